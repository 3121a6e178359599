#include "shoal/training/memory/inventory.h"

#include <algorithm>

namespace shoal::memory {
namespace {

using layout::TensorSpec;

int find_largest_rank(const std::vector<TensorSpec>& specs, const tensor_parallel::Plan& split, int ranks) {
  std::vector<int64_t> elements(ranks);
  for (int rank = 0; rank < ranks && ranks > 1; ++rank) {
    for (const TensorSpec& spec : specs) elements[rank] += split.apply(spec, rank).elements();
  }
  return static_cast<int>(std::ranges::max_element(elements) - elements.begin());
}

Inventory::Unit count_unit(const Specs& specs) {
  Inventory::Unit unit;
  for (const auto& [name, spec] : specs) {
    const double elements = spec.elements();
    unit.all += elements;
    if (!spec.trainable) continue;
    unit.trainable += elements;
    const auto alike =
        std::ranges::find_if(unit.trainable_tensors, [&spec = spec](const Inventory::Alike& known) {
          return known.spec.shape == spec.shape && known.spec.role == spec.role;
        });
    if (alike == unit.trainable_tensors.end()) {
      unit.trainable_tensors.push_back({spec, elements});
    } else {
      alike->elements += elements;
    }
  }
  return unit;
}

// Whether anything before the first block is trained, so that backward has to pass through them all.
bool trains_inputs(const nn::ModelConfig& config, const Specs& root) {
  return std::ranges::any_of(root, [&](const auto& entry) {
    const TensorSpec& spec = entry.second;
    return spec.trainable && spec.role != layout::Role::Vector && spec.name != nn::kHeadName &&
           !spec.name.starts_with(config.names.root + "project_out");
  });
}

// The weights that a token is not multiplied by.
double idle_experts(const nn::ModelConfig& config, int tensor_ranks) {
  const nn::ExpertConfig& experts = config.experts;
  return 3.0 * (experts.count - experts.per_token) * experts.size * config.hidden_size / tensor_ranks;
}

}  // namespace

Inventory::Inventory(const models::Outline& model, const config::TrainSettings& settings, bool on_gpu,
                     bool quiet)
    : arithmetic{settings.dtype, on_gpu, model.tuning.lora && model.tuning.lora->dropout > 0},
      hidden_size(model.config.hidden_size) {
  const nn::ModelConfig& config = model.config;
  const int ranks = settings.tensor_parallel;
  const tensor_parallel::Plan split = models::plan_split(config, ranks, settings.partition, quiet);
  const nn::Decoder decoder(config, model.tuning);
  const int rank = find_largest_rank(decoder.parameters().specs(), split, ranks);

  bool gradients_flow = false;
  for (const nn::UnitSpec& members : decoder.parameters().units()) {
    Specs specs;
    int64_t& whole_trainable = trainable_parameters.emplace_back();
    for (const ops::Parameter* parameter : members.parameters) {
      const TensorSpec& whole = parameter->spec();
      specs.emplace(whole.name, split.apply(whole, rank));
      parameters += whole.elements();
      if (whole.trainable) whole_trainable += whole.elements();
    }
    Unit& unit = units.emplace_back(count_unit(specs));
    multiplies_per_token += unit.all;
    if (units.size() == 1) {
      unit.activations = root_activations(config, specs, arithmetic);
      unit.has_backward = true;
      head_ids = specs.at(config.tied ? config.names.embedding_weight() : nn::kHeadName).shape[0];
      gradients_flow = trains_inputs(config, specs);
      continue;
    }
    const nn::LayerConfig& layer = config.layers[units.size() - 2];
    unit.activations = block_activations(config, layer, members.name + ".", specs, arithmetic);
    unit.has_backward = gradients_flow = gradients_flow || unit.trainable > 0;
    if (layer.sparse) multiplies_per_token -= idle_experts(config, ranks);
  }
}

}  // namespace shoal::memory
