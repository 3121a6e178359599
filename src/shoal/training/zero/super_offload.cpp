#include "shoal/training/zero/super_offload.h"

#include <algorithm>

#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/training/zero/update.h"

namespace shoal::zero {
namespace {

// The worker gets no cores of its own if the training thread also has updates to compute on the CPU.
double worker_core_share(const ShardedModel& model) {
  const auto waits = [](const ParamShard& shard) {
    return shard.spec().trainable && shard.update_device().is_cpu() && shard.speculative_buffers().empty();
  };
  return std::ranges::any_of(model.param_shards(), waits) ? 0 : 0.8;
}

std::vector<uint64_t> versions_of_inputs(const ParamShard& shard) {
  const Operands operands = in_place(shard);
  std::vector<uint64_t> versions = {operands.gradient->version()};
  for (const OffloadBuffer* buffer : operands.before) versions.push_back(buffer->version());
  return versions;
}

// A formula has only float members, so it has no padding and can be compared as bytes.
bool same_bits(const kernels::Formula& one, const kernels::Formula& other) {
  const auto bytes = [](const auto& kind) {
    return std::as_bytes(std::span<const std::decay_t<decltype(kind)>>(&kind, 1));
  };
  return one.index() == other.index() && std::ranges::equal(std::visit(bytes, one), std::visit(bytes, other));
}

}  // namespace

SuperOffload::SuperOffload(ShardedModel& model, const optim::Optimizer& optimizer)
    : model_(model),
      optimizer_(optimizer),
      speculations_(model.param_shards().size()),
      cores_(model.policy(), worker_core_share(model)),
      worker_(cores_) {
  if (std::ranges::all_of(model.param_shards(),
                          [](const ParamShard& shard) { return shard.speculative_buffers().empty(); })) {
    log_warning("super_offload has no effect, since this optimizer cannot update a tensor before the step");
  }
}

void SuperOffload::prepare_step(const optim::Schedule::Values& now, float gradient_scale) {
  discard();
  expected_scale_ = gradient_scale;
  if (last_step_clipped_) return;
  for (const ParamShard& shard : model_.param_shards()) {
    if (shard.speculative_buffers().empty()) continue;
    speculations_[model_.index_of(shard)] = {optimizer_.rule(shard.spec(), now, shard.steps + 1)};
  }
}

void SuperOffload::start(ParamShard& shard) {
  if (std::optional<Speculation>& speculation = speculations_[model_.index_of(shard)]) {
    speculation->versions = launch(shard, speculation->rule, *expected_scale_);
  }
}

std::vector<uint64_t> SuperOffload::launch(const ParamShard& shard, const optim::Rule& rule,
                                           float gradient_scale) {
  Operands operands = in_place(shard);
  for (size_t i = 0; i < operands.after.size(); ++i) operands.after[i] = &shard.speculative_buffers()[i];
  operands.weight = nullptr;
  worker_.start(update_op(shard, operands, rule, gradient_scale));
  return versions_of_inputs(shard);
}

bool SuperOffload::is_valid(const ParamShard& shard, const optim::Rule& rule) const {
  const std::optional<Speculation>& speculation = speculations_[model_.index_of(shard)];
  return speculation && speculation->versions == versions_of_inputs(shard) &&
         same_bits(speculation->rule.formula, rule.formula);
}

std::vector<ParamShard*> SuperOffload::commit(std::span<ParamShard* const> param_shards,
                                              const optim::Schedule::Values& now, float gradient_scale) {
  last_step_clipped_ = expected_scale_ && expected_scale_ != gradient_scale;
  if (last_step_clipped_) discard();
  std::vector<ParamShard*> remaining, taken;
  double kept = 0;
  // Go in backward's order, since the worker finishes the shards in that order.
  for (auto place = param_shards.rbegin(); place != param_shards.rend(); ++place) {
    ParamShard& shard = **place;
    const optim::Rule rule = optimizer_.rule(shard.spec(), now, shard.steps + 1);
    if (is_valid(shard, rule)) {
      ++kept;
    } else if (!shard.speculative_buffers().empty() && cores_.worker_threads() > thread_count()) {
      launch(shard, rule, gradient_scale);
    } else {
      remaining.push_back(&shard);
      continue;
    }
    taken.push_back(&shard);
  }
  std::vector<ChunkedOp> installs;
  for (ParamShard* shard : taken) {
    ++shard->steps;
    const Operands operands = in_place(*shard);
    for (size_t i = 0; i < operands.before.size(); ++i)
      std::swap(*operands.before[i], shard->speculative_buffers()[i]);
    installs.push_back(copy_over(shard->buffer(kWeight), shard->buffer(kMaster)));
  }
  for_each_chunk(installs);
  share_kept_ = kept / static_cast<double>(std::max<size_t>(1, param_shards.size()));
  std::ranges::reverse(remaining);
  return remaining;
}

void SuperOffload::discard() {
  worker_.skip_waiting();
  std::ranges::fill(speculations_, std::nullopt);
  expected_scale_.reset();
}

}  // namespace shoal::zero
