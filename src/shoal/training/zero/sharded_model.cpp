#include "shoal/training/zero/sharded_model.h"

#include <algorithm>
#include <map>

#include "shoal/training/zero/zenflow.h"

namespace shoal::zero {
namespace {

std::vector<int64_t> count_trainable(std::span<const nn::UnitSpec> units) {
  std::vector<int64_t> counts(units.size());
  for (size_t unit = 0; unit < units.size(); ++unit) {
    for (const ops::Parameter* parameter : units[unit].parameters) {
      if (parameter->trainable()) counts[unit] += parameter->spec().whole_elements();
    }
  }
  return counts;
}

}  // namespace

ParamShard::StateSpec state_spec_of(const layout::TensorSpec& spec, const Policy& policy, Tier tier,
                                    const optim::Optimizer& optimizer) {
  if (!spec.trainable) return {};
  ParamShard::StateSpec state_spec{
      .tier = tier, .master = policy.has_masters(tier), .state_names = optimizer.state_names(spec)};
  state_spec.rule_states = state_spec.state_names.size();
  state_spec.speculative = policy.speculates(tier) && optimizer.rule(spec, {}, 1).is_reversible();
  if (policy.offload.zenflow) {
    std::ranges::copy(ZenFlow::state_names(*policy.offload.zenflow, spec),
                      std::back_inserter(state_spec.state_names));
  }
  return state_spec;
}

ShardedModel::ShardedModel(std::span<const nn::UnitSpec> units, const Policy& policy,
                           const optim::Optimizer& optimizer, const parallel::ProcessGroups& groups)
    : policy_(policy), groups_(groups), allocator_(policy), units_(units.size()) {
  const std::vector<Tier> state_tiers = policy.state_tiers(count_trainable(units));
  for (size_t unit = 0; unit < units.size(); ++unit) {
    std::map<BufferKey, std::vector<ops::Parameter*>> by_key;
    for (ops::Parameter* parameter : units[unit].parameters) {
      by_key[policy.key_of(parameter->spec())].push_back(parameter);
    }
    for (const auto& [key, members] : by_key) {
      const Policy own = policy.for_buffer(key);
      FlatBuffer& buffer =
          units_[unit].emplace_back(units[unit].name + (key.trainable ? "" : " (frozen)"), members, key, own,
                                    groups, allocator_, state_tiers[unit]);
      for (size_t i = 0; i < members.size(); ++i) {
        param_shards_.emplace_back(*members[i], buffer, i,
                                   state_spec_of(members[i]->spec(), own, state_tiers[unit], optimizer),
                                   allocator_);
      }
    }
    unit_of_.resize(param_shards_.size(), unit);
  }
  allocator_.secure_space();
}

void ShardedModel::load(const WeightSource& source) {
  std::vector<ChunkedOp> ops;
  for (const ParamShard& shard : param_shards_) {
    shard.flush();
    ChunkedOp& op = ops.emplace_back(ChunkedOp{{{&shard.buffer(kWeight), Access::Mode::Write}},
                                               {0, shard.range().size()},
                                               shard.buffer(kMaster).device()});
    if (shard.has_master()) op.accesses.push_back({&shard.buffer(kMaster), Access::Mode::Write});
    op.work = [&](layout::Range chunk, std::span<const at::Tensor> places) {
      const int64_t first = shard.range().begin;
      const at::Tensor values = source(shard.spec(), {first + chunk.begin, first + chunk.end});
      for (const at::Tensor& place : places) place.copy_(values);
    };
  }
  for_each_chunk(ops);
  for (FlatBuffer& buffer : buffers()) buffer.mark_stale();
}

}  // namespace shoal::zero
