#include "shoal/training/trainer/weight_tensors.h"

#include <limits>

namespace shoal::trainer {

engine::TensorSet weight_tensors(const models::Model& model, const zero::ShardedModel& sharded,
                                 zero::ModelState field) {
  const std::optional<nn::AdapterConfig> adapter = model.adapter_config();
  field.latest = true;
  // PEFT reads no sharded adapters.
  engine::TensorSet set{
      .stem = adapter ? nn::kAdapterStem : "model",
      .max_file_bytes = adapter ? std::numeric_limits<int64_t>::max() : models::kMaxWeightFileBytes};
  // A finished full model no longer depends on its base.
  if (model.base_identity() && (adapter || field.kind == zero::ModelState::Kind::Master))
    set.metadata = model.base_identity()->as_metadata();
  for (const zero::ParamShard& shard : sharded.param_shards()) {
    const std::string& name = shard.spec().name;
    if (adapter && !model.parameters().in_adapter(name)) continue;
    const zero::ModelState own = shard.spec().trainable ? field : zero::kWeight;
    set.tensors.push_back({adapter ? nn::kAdapterPrefix + name : name, &shard, own, shard.dtype(own)});
    // PEFT looks for a tied pair under both names.
    if (adapter && adapter->keeps_tie && name == model.config().names.embedding_weight()) {
      set.tensors.push_back({concat(nn::kAdapterPrefix, nn::kHeadName), &shard, own, shard.dtype(own)});
    }
  }
  return set;
}

}  // namespace shoal::trainer
