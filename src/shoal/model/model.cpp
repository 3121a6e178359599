#include "shoal/model/model.h"

#include <set>

#include "shoal/base/log.h"
#include "shoal/base/parallel.h"
#include "shoal/base/strings.h"
#include "shoal/checkpoint/tensor_file.h"
#include "shoal/hub/resolve.h"

namespace shoal::model {
namespace {

// The config comes first, so that an unsupported model is refused before its weights are downloaded.
fs::path fetch(const ModelOptions& options) {
  fs::path folder = hub::resolve_model(options.name, hub::Needs::Metadata);
  require(!is_adapter(folder) || fs::exists(folder / "config.json"), options.name,
          " is a LoRA adapter; give its base model as --model and the adapter as --adapter");
  check_supported(folder);
  return options.random_weights ? folder : hub::resolve_model(options.name, hub::Needs::Weights);
}

std::optional<hub::WeightFiles> open_base(const fs::path& folder, bool random_weights) {
  if (random_weights || std::distance(fs::directory_iterator(folder), {}) == 1) {
    log_info("Starting from random weights",
             random_weights ? "" : ", since the model's folder has only config.json");
    return std::nullopt;
  }
  require(hub::has_weights(folder), folder,
          " has no model.safetensors; add the weights, or pass --random-init to train from scratch");
  return hub::WeightFiles(folder);
}

bool head_equals_embedding(const hub::WeightFiles& files) {
  const hub::StoredTensor& head = *files.find(kHeadName);
  if (head.shape != files.find(kEmbeddingName)->shape) return false;
  for (const layout::Range chunk : layout::chunks_of({0, head.elements()})) {
    const auto values = [&](const char* name) {
      return checkpoint::read_range(files, name, chunk).to(at::kFloat);
    };
    if (!values(kHeadName).equal(values(kEmbeddingName))) return false;
  }
  return true;
}

ModelConfig read_config(const fs::path& folder, const std::optional<hub::WeightFiles>& files) {
  ModelConfig config = read_model_config(folder);
  if (config.tied && files && files->find(kHeadName) && files->find(kEmbeddingName) &&
      !head_equals_embedding(*files)) {
    log_warning(folder, " ties ", kHeadName,
                " to the embedding but stores different values; as in transformers, they stay apart");
    config.tied = false;
  }
  return config;
}

Tuning settle_tuning(const ModelOptions& options) {
  Tuning tuning = options.tuning;
  if (options.adapter) tuning.lora = read_adapter_config(*options.adapter).lora;
  return tuning;
}

at::Tensor fill(const layout::TensorSpec& spec, layout::Range range, const RandomKey& key, double deviation) {
  if (spec.fill == layout::Fill::Zeros) return at::zeros({range.size()}, at::kFloat);
  if (spec.fill == layout::Fill::Ones) return at::ones({range.size()}, at::kFloat);
  at::Tensor values = at::empty({range.size()}, at::kFloat);
  float* cells = values.data_ptr<float>();
  const double bound = 1 / std::sqrt(spec.shape.back());
  parallel_blocks(range.size(), 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      cells[i] = static_cast<float>(spec.fill == layout::Fill::Normal
                                        ? deviation * key.normal(range.begin + i)
                                        : bound * (2 * key.uniform(range.begin + i) - 1));
    }
  });
  return values;
}

uint64_t sample_checksum(const Model& model) {
  LargeJson config = model.config().json;  // Sorts the keys.
  for (const char* incidental : {"dtype", "torch_dtype", "transformers_version", "_name_or_path"}) {
    config.erase(incidental);
  }
  const std::string settings = config.dump();
  checkpoint::Checksum checksum;
  checksum.add(std::as_bytes(std::span(settings)));
  for (const layout::TensorSpec& spec : model.parameters().specs()) {
    if (is_lora_factor(spec.name)) continue;
    const std::string heading = spec.name + join(spec.shape);
    const at::Tensor values = model.read(spec, {0, std::min<int64_t>(spec.elements(), 256)}).to(at::kFloat);
    checksum.add(std::as_bytes(std::span(heading)));
    checksum.add(std::as_bytes(std::span(values.data_ptr<float>(), values.numel())));
  }
  return checksum.value();
}

}  // namespace

Model::Model(const ModelOptions& options)
    : name_(fs::is_directory(options.name) ? fs::canonical(options.name).string() : options.name),
      folder_(fetch(options)),
      base_(open_base(folder_, options.random_weights)),
      config_(read_config(folder_, base_)),
      decoder_(config_, settle_tuning(options)),
      companions_(read_companions(folder_)),
      fill_key_(RandomKey(options.seed).with("weights")) {
  require(base_ || !parameters().lora(),
          "LoRA needs a trained base model; an adapter for random weights is of no use");
  if (base_) check(*base_, folder_);
  fingerprint_ = sample_checksum(*this);
  if (!options.adapter) return;
  overlay(*options.adapter);
  for (auto& [name, contents] : read_companions(*options.adapter)) companions_[name] = std::move(contents);
}

std::optional<AdapterConfig> Model::adapter_config() const {
  if (!parameters().lora()) return std::nullopt;
  return AdapterConfig{*parameters().lora(), name_, config_.tied && parameters().in_adapter(kEmbeddingName)};
}

void Model::overlay(const fs::path& saved) {
  const std::optional<AdapterConfig> adapter = adapter_config();
  require(is_adapter(saved) == adapter.has_value(), saved, " was trained ", adapter ? "without" : "with",
          " LoRA; pass the LoRA flags of that run");
  require(!adapter || !adapter->keeps_tie || read_adapter_config(saved).keeps_tie, saved,
          " trains a tied embedding or head apart from its twin, which is not supported; merge it with PEFT");
  check(adapter ? adapter_.emplace(saved, kAdapterStem) : base_.emplace(saved), saved);
}

Model::Stored Model::locate(const layout::TensorSpec& spec) const {
  const bool adapted = parameters().in_adapter(spec.name);
  const std::optional<hub::WeightFiles>& files =
      is_lora_factor(spec.name) || (adapted && adapter_) ? adapter_ : base_;
  if (!files) return {};
  const std::string prefix = &files == &adapter_ ? kAdapterPrefix : "";
  // A tied pair may be stored under either name.
  const bool as_head = config_.tied && spec.name == kEmbeddingName &&
                       files->find(prefix + spec.name) == nullptr &&
                       files->find(prefix + kHeadName) != nullptr;
  return {&*files, prefix + (as_head ? kHeadName : spec.name)};
}

void Model::check(const hub::WeightFiles& files, const fs::path& folder) const {
  const std::vector<std::string> names = files.names();
  std::set<std::string> unused(names.begin(), names.end());
  for (const layout::TensorSpec& spec : parameters().specs()) {
    const Stored stored = locate(spec);
    if (stored.files != &files) continue;
    const hub::StoredTensor* tensor = files.find(stored.name);
    require(tensor != nullptr, folder, " has no tensor ", stored.name,
            "; its weights do not fit the model's config");
    require(tensor->shape == spec.shape, folder, ": ", stored.name, " has shape [", join(tensor->shape),
            "], but the model's config calls for [", join(spec.shape), "]");
    unused.erase(stored.name);
  }
  std::erase_if(unused, [&](const std::string& name) {
    return name.ends_with("rotary_emb.inv_freq") || (config_.tied && name.ends_with(kHeadName));
  });
  if (unused.empty()) return;
  require(&files != (adapter_ ? &*adapter_ : nullptr), folder, " holds ", *unused.begin(),
          ", which these LoRA settings have no place for; use those that it was trained with");
  log_warning(folder, " holds ", unused.size(), " tensors that the model does not use, such as ",
              *unused.begin());
}

at::Tensor Model::read(const layout::TensorSpec& spec, layout::Range range) const {
  const Stored stored = locate(spec);
  if (stored.files != nullptr) return checkpoint::read_range(*stored.files, stored.name, range);
  return fill(spec, range, fill_key_.with(spec.name), config_.initializer_range);
}

}  // namespace shoal::model
