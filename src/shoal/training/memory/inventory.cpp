#include "shoal/training/memory/inventory.h"

#include <algorithm>
#include <cmath>

namespace shoal::memory {
namespace {

using layout::TensorSpec;

int find_largest_rank(const std::vector<TensorSpec>& specs, const tensor_parallel::Plan& split, int ranks) {
  std::vector<int64_t> elements(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const TensorSpec& spec : specs) elements[rank] += split.apply(spec, rank).elements();
  }
  return static_cast<int>(std::ranges::max_element(elements) - elements.begin());
}

void add_tensor(Inventory::Unit& unit, const TensorSpec& spec) {
  const double elements = spec.elements();
  unit.all += elements;
  if (spec.trainable) unit.trainable += elements;
  const auto alike = std::ranges::find_if(unit.tensors, [&](const Inventory::TensorKind& known) {
    return known.spec.shape == spec.shape && known.spec.role == spec.role &&
           known.spec.trainable == spec.trainable && known.spec.keeps_fp32 == spec.keeps_fp32 &&
           known.spec.split.mesh_axes == spec.split.mesh_axes;
  });
  if (alike == unit.tensors.end()) {
    unit.tensors.push_back({spec, elements});
  } else {
    alike->elements += elements;
  }
}

// The memory of the parameters that have a dense form, once Model::pack_trained has copied them.
double count_repacked_bytes(const nn::ParameterTable& table, DType dtype) {
  double bytes = 0;
  for (const TensorSpec& spec : table.specs()) {
    if (table.is_packed_only(spec.name)) continue;
    const bool in_fp32 = spec.keeps_fp32 || nn::is_lora_tensor(spec.name) ||
                         (table.adapter() != nullptr && table.adapter()->changes_table(spec.name));
    bytes += spec.elements() * bytes_of(in_fp32 ? DType::Fp32 : dtype);
  }
  return bytes;
}

}  // namespace

Inventory::Inventory(const models::ModelMetadata& model, const config::TrainSettings& settings,
                     data::ObjectiveKind objective, bool on_gpu, bool quiet)
    : on_gpu(on_gpu),
      // On the CPU, GRPO's trainer computes as its sampler does; see nn::Batch::rounds_as_generation.
      activation_dtype(objective == data::ObjectiveKind::Grpo && !on_gpu ? DType::Fp32 : settings.dtype),
      hidden_size(model.config.hidden_size) {
  const int ranks = settings.tensor_parallel;
  const tensor_parallel::Plan split = models::plan_split(model.config, ranks, settings.partition, quiet);
  const int rank =
      ranks == 1
          ? 0
          : find_largest_rank(nn::Decoder(model.config, model.tuning).parameters().specs(), split, ranks);
  const nn::Decoder decoder(model.config, model.tuning, {.plan = split, .rank = rank});
  const nn::Description description = decoder.describe(activation_dtype, on_gpu);
  const TensorSpec& head = *decoder.parameters().find(model.config.head_weight());
  head_ids = head.shape[0];
  shares_prompts = decoder.shares_prefixes(model.config.max_positions);
  if (model.config.logit_softcap > 0) logit_chunks += 1;
  // An adapter's graph holds the logits before and after it, and backward adds their two gradients.
  if (const nn::Adapter* adapter = decoder.parameters().adapter();
      adapter != nullptr && adapter->changes_table(head.name))
    logit_chunks += 4;
  multiplies_per_token = -description.inactive_weights;

  const nn::ParameterTable& table = decoder.parameters();
  for (const TensorSpec& spec : table.specs()) {
    if (!table.is_buffer(spec.name)) parameters += spec.whole_elements();
    if (spec.role != layout::Role::Embedding || spec.name == head.name)
      multiplies_per_token += spec.elements();
    if (!table.is_packed_only(spec.name)) continue;
    const nn::PackedFormat format{spec.keeps_fp32 ? DType::Fp32 : settings.dtype, table.base_quantization()};
    packed_elements += spec.elements();
    packed_bytes += nn::packed_bytes(spec, format);
    if (!on_gpu || !format.quantization) continue;
    const int64_t block =
        std::min(nn::input_width(spec) * nn::output_width(spec), ops::kDequantizedGpuElements);
    dequantized_bytes = std::max<double>(dequantized_bytes, block * bytes_of(format.dtype));
  }

  repacked_bytes = count_repacked_bytes(table, settings.dtype);
  is_own_reference =
      table.adapter() != nullptr && table.adapter()->keeps_base() && model.tuning.saved_adapter.empty();
  const nn::PackedFormat sampled{settings.dtype, table.base_quantization()};
  const DType cache_dtype = on_gpu ? settings.dtype : decoder.cache_dtype(sampled, table.lora().has_value());
  const nn::CacheSpec& cache = description.cache;
  generation = {
      .vocabulary_size = model.config.vocabulary_size,
      .max_positions = model.config.max_positions,
      .weight_count = std::llround(multiplies_per_token) + description.inactive_weights,
      .multiplies_per_token = std::llround(multiplies_per_token),
      .cache_bytes = {layout::kBlockTokens * cache.bytes_per_token(cache_dtype),
                      layout::kBlockTokens * cache.sliding_bytes_per_token(cache_dtype), cache.state_bytes()},
      .window = cache.window()};

  bool gradients_flow = decoder.trains_embeddings();
  for (const nn::UnitSpec& members : table.units()) {
    const bool is_root = units.empty();
    Unit unit{.activations = description.activations[units.size()]};
    int64_t& unsplit_trainable = trainable_parameters.emplace_back();
    for (const ops::Parameter* parameter : members.parameters) {
      const TensorSpec& spec = parameter->spec();
      add_tensor(unit, spec);
      if (spec.trainable) unsplit_trainable += spec.whole_elements();
      // With 16-bit values, a GPU writes a weight's gradient to an fp32 temporary before it accumulates it.
      if (on_gpu && settings.dtype != DType::Fp32 && spec.trainable && (!is_root || &spec == &head)) {
        double& scratch = unit.activations.scratch.fixed;
        scratch = std::max(scratch, nn::kFp32Bytes * spec.elements());
      }
    }
    if (!is_root) gradients_flow |= unit.trainable > 0;
    unit.has_backward = is_root || gradients_flow;
    units.push_back(std::move(unit));
  }
}

}  // namespace shoal::memory
