#include "shoal/models/base_identity.h"

#include <iomanip>

#include "shoal/backend/comm/numbers.h"
#include "shoal/core/parallel.h"
#include "shoal/io/checkpoint/tensor_file.h"

// Saved adapters and checkpoints hold these fingerprints, so neither formula may ever change.
namespace shoal::models {
namespace {

constexpr const char* kNameKey = "base_model";
constexpr const char* kWeightsKey = "base_weights_xxh3";
constexpr const char* kSettingsKey = "base_settings_xxh3";

constexpr int64_t kFingerprintChunk = 1 << 18;  // Elements. Their fp32 copy stays in a core's cache.

struct ChunkOfTensor {
  const StoredName* tensor;
  layout::Range range;
};

uint64_t checksum_of(const std::string& heading, std::span<const float> values = {}) {
  checkpoint::Checksum checksum;
  checksum.add(std::as_bytes(std::span(heading)));
  checksum.add(std::as_bytes(values));
  return checksum.value();
}

}  // namespace

std::optional<BaseIdentity> BaseIdentity::recorded_in(const hub::WeightFiles& files) {
  hub::Metadata metadata = files.metadata();
  if (!metadata.contains(kWeightsKey)) return std::nullopt;
  return BaseIdentity{metadata[kNameKey], metadata[kWeightsKey], metadata[kSettingsKey]};
}

hub::Metadata BaseIdentity::as_metadata() const {
  return {{kNameKey, name}, {kWeightsKey, weights}, {kSettingsKey, settings}};
}

void BaseIdentity::require_same(const BaseIdentity& recorded, const fs::path& saved) const {
  if (weights == recorded.weights && settings == recorded.settings) return;
  const char* what = weights == recorded.weights ? "the settings in config.json" : "the weights";
  reject(saved, " was trained on the base model ", recorded.name, ", and ", what,
         name == recorded.name ? " there have changed since" : " of " + name + " are different",
         ". Name the original model, or a copy of it: with --model to train, and with --base otherwise");
}

// The sum of the checksums of all chunks, which does not depend on who takes which.
std::string fingerprint_weights(const hub::WeightFiles& files, std::span<const StoredName> tensors,
                                comm::Communicator& ranks) {
  std::vector<ChunkOfTensor> chunks;
  for (const StoredName& tensor : tensors) {
    const int64_t elements = files.find(tensor.second)->elements();
    for (int64_t first = 0; first < elements; first += kFingerprintChunk) {
      chunks.push_back({&tensor, {first, std::min(elements, first + kFingerprintChunk)}});
    }
  }
  const int64_t begin = std::ssize(chunks) * ranks.rank() / ranks.size();
  const int64_t end = std::ssize(chunks) * (ranks.rank() + 1) / ranks.size();
  std::atomic<uint64_t> own = 0;
  parallel_for(end - begin, [&](int64_t index) {
    const auto& [tensor, range] = chunks[begin + index];
    const at::Tensor values = checkpoint::read_range(files, tensor->second, range).to(at::kFloat);
    own += checksum_of(concat(tensor->first, " ", range.begin),
                       {values.const_data_ptr<float>(), static_cast<size_t>(values.numel())});
  });
  // In halves, so that the signed sums cannot overflow.
  std::array<int64_t, 2> halves = {static_cast<int64_t>(own >> 32), static_cast<int64_t>(own & UINT32_MAX)};
  comm::all_reduce_numbers<int64_t>(ranks, halves, comm::Reduction::Sum, "the base model's fingerprint");
  return checkpoint::hexadecimal((static_cast<uint64_t>(halves[0]) << 32) + static_cast<uint64_t>(halves[1]));
}

// Only what the tensors' names and sizes do not tell. Five digits hide how each math library rounds.
std::string fingerprint_settings(const nn::ModelConfig& config) {
  std::ostringstream text;
  text << std::setprecision(5);
  const auto add = [&](const auto&... values) { ((text << values << ' '), ...); };
  add(config.num_heads, config.num_kv_heads, config.head_dim, config.norm_epsilon, config.embedding_scale,
      config.residual_scale, config.logit_scale, config.experts.per_token, config.experts.renormalize);
  add(config.activation == ops::Activation::Silu, config.activation == ops::Activation::Relu,
      config.activation == ops::Activation::Gelu, config.structure.wiring == nn::Wiring::NormAfter);
  for (const nn::LayerConfig& layer : config.layers) add(layer.window.value_or(0), layer.attention_scale);
  if (config.rope) {
    const nn::Rope::Scaling& scaling = config.rope->scaling();
    add(scaling.amplitude);
    for (int64_t pair = 0; pair < config.rope->pairs(); ++pair) {
      add(scaling.frequency(pair, 1));
      if (const auto length = scaling.changes_after) add(*length, scaling.frequency(pair, 2 * *length));
    }
  }
  return checkpoint::hexadecimal(checksum_of(text.str()));
}

}  // namespace shoal::models
