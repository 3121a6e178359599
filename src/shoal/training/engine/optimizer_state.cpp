#include "shoal/training/engine/optimizer_state.h"

#include <algorithm>

#include "shoal/core/layout/shares.h"
#include "shoal/core/log.h"
#include "shoal/io/checkpoint/tensor_file.h"

namespace shoal::engine {
namespace {

// There are no files if the optimizer keeps no state, as with plain SGD.
std::optional<hub::WeightFiles> open_state_files(const fs::path& folder) {
  if (!fs::exists(folder / concat(kOptimizerStem, ".safetensors")) &&
      !fs::exists(folder / hub::weight_index_name(kOptimizerStem))) {
    return std::nullopt;
  }
  return std::make_optional<hub::WeightFiles>(folder, kOptimizerStem);
}

bool holds(const std::optional<hub::WeightFiles>& files, const zero::ParamShard& shard,
           const std::string& state) {
  const hub::StoredTensor* stored =
      files ? files->find(state_tensor_name(shard.spec().name, state)) : nullptr;
  return stored != nullptr && stored->shape == shard.spec().whole_shape();
}

// ZenFlow's own state may be missing: it then starts a new interval.
bool holds_state_of(const std::optional<hub::WeightFiles>& files, const zero::ParamShard& shard) {
  return std::ranges::all_of(std::span(shard.state_names()).first(shard.rule_states()),
                             [&](const std::string& state) { return holds(files, shard, state); });
}

zero::StateSource source_of(const std::optional<hub::WeightFiles>& files) {
  return [&files](const zero::ParamShard& shard, const std::string& state, layout::Range part) {
    if (!holds(files, shard, state)) return at::Tensor();
    return checkpoint::read_runs(*files, state_tensor_name(shard.spec().name, state),
                                 layout::whole_runs(shard.spec(), part));
  };
}

// Zeroes the optimizer's state, since an engine may have trained before it loads a checkpoint.
void forget_updates(zero::ParamShard& shard) {
  if (std::exchange(shard.steps, 0) == 0) return;
  for (size_t i = 0; i < shard.rule_states(); ++i) {
    for (const layout::Range chunk : layout::chunks_of(shard.range())) {
      shard.write(zero::optimizer_state(i), chunk, at::zeros({chunk.size()}));
    }
  }
}

}  // namespace

TensorSet optimizer_tensors(const zero::ShardedModel& model) {
  TensorSet set{.stem = kOptimizerStem};
  int64_t bytes = 0;
  for (const zero::ParamShard& shard : model.param_shards()) {
    const auto add = [&](const std::string& state, zero::ModelState field) {
      set.tensors.push_back({state_tensor_name(shard.spec().name, state), &shard, field, DType::Fp32});
      bytes += shard.spec().whole_elements() * bytes_of(DType::Fp32);
    };
    for (size_t i = 0; i < shard.state_names().size(); ++i)
      add(shard.state_names()[i], zero::optimizer_state(i));
    if (shard.defers_updates()) add(zero::kTrainingMaster, zero::kMaster);
  }
  // Make enough files that the ranks can share the writing and checking evenly.
  set.max_file_bytes =
      std::clamp<int64_t>(bytes / (2 * model.world().size()), int64_t{1} << 26, int64_t{1} << 32);
  return set;
}

Json update_counts(const zero::ShardedModel& model) {
  Json counts = Json::object();
  for (const zero::ParamShard& shard : model.param_shards()) {
    if (shard.spec().trainable) counts[shard.spec().name] = shard.steps;
  }
  return counts;
}

void restore_optimizer(TrainEngine& engine, const fs::path& folder, const Json& state,
                       const std::string& rule) {
  const bool same_rule = state.at("settings").at("optimizer") == rule;
  const Json counts = same_rule ? state.at("update_counts") : Json::object();
  const std::optional<hub::WeightFiles> files = open_state_files(folder);
  const zero::StateSource read = source_of(files);
  std::vector<std::string> afresh;
  for (zero::ParamShard& shard : engine.model().param_shards()) {
    if (!shard.spec().trainable) continue;
    if (!counts.contains(shard.spec().name) || !holds_state_of(files, shard)) {
      afresh.push_back(shard.spec().name);
      forget_updates(shard);
      continue;
    }
    shard.steps = counts[shard.spec().name];
    for (size_t i = 0; i < shard.state_names().size(); ++i) {
      for (const layout::Range chunk : layout::chunks_of(shard.range())) {
        const at::Tensor values = read(shard, shard.state_names()[i], chunk);
        if (values.defined()) shard.write(zero::optimizer_state(i), chunk, values);
      }
    }
  }
  engine.zero_optimizer().restore(same_rule ? state.value("stepper", Json()) : Json(), read);
  if (afresh.empty()) return;
  log_warning(folder, " has no optimizer state for ", afresh.size(), " tensors, such as ", afresh.front(),
              "; theirs starts from zero");
}

}  // namespace shoal::engine
