#pragma once

#include <functional>
#include <list>
#include <span>

#include "shoal/nn/unit_spec.h"
#include "shoal/training/optim/optimizer.h"
#include "shoal/training/zero/param_shard.h"

namespace shoal::zero {

// Owns the memory of a model's parameters, gradients and optimizer state on this rank. It knows tensors, and
// nothing of what the model computes. The parameters must outlive it.
class ShardedModel {
 public:
  // A list, because pieces and jobs under way point into it. It has a buffer for each kind of parameter
  // that is held in its own way. Those of trainable parameters come first.
  using Unit = std::list<FlatBuffer>;

  // The weights of part of a parameter, flat, in any dtype and on any device.
  using WeightSource = std::function<at::Tensor(const layout::TensorSpec&, layout::Range)>;

  ShardedModel(std::span<const nn::UnitSpec> units, const Policy& policy, const optim::Optimizer& optimizer,
               const parallel::ProcessGroups& groups);

  const Policy& policy() const { return policy_; }
  const parallel::ProcessGroups& groups() const { return groups_; }
  comm::Communicator& world() const { return groups_.world(); }
  std::span<Unit> units() { return units_; }

  // One for each parameter, in the same order on every rank.
  std::span<ParamShard> param_shards() { return param_shards_; }
  std::span<const ParamShard> param_shards() const { return param_shards_; }
  int64_t index_of(const ParamShard& shard) const { return &shard - param_shards_.data(); }
  size_t unit_of(const ParamShard& shard) const { return unit_of_[index_of(shard)]; }

  // Asks only for this rank's pieces, a chunk at a time.
  void load(const WeightSource& source);

  std::optional<swap::Traffic> take_disk_traffic() { return allocator_.take_disk_traffic(); }

 private:
  Policy policy_;
  parallel::ProcessGroups groups_;
  OffloadAllocator allocator_;
  std::vector<Unit> units_;
  std::vector<ParamShard> param_shards_;
  std::vector<size_t> unit_of_;  // By piece.
};

inline bool trains(const ShardedModel::Unit& unit) { return !unit.empty() && unit.front().trainable(); }

// What a parameter keeps beside its weight and gradient, if its unit's state is in that tier.
ParamShard::StateSpec state_spec_of(const layout::TensorSpec& spec, const Policy& policy, Tier tier,
                                    const optim::Optimizer& optimizer);

}  // namespace shoal::zero
