#include "shoal/training/zero/super_offload.h"

#include <algorithm>

#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/training/zero/update.h"

namespace shoal::zero {
namespace {

// None are set aside if the training thread is left with updates of its own.
double worker_core_share(const ShardedModel& model) {
  const auto waits = [](const ParamShard& shard) {
    return shard.spec().trainable && shard.update_device().is_cpu() && shard.spares().empty();
  };
  return std::ranges::any_of(model.param_shards(), waits) ? 0 : 0.8;
}

std::vector<uint64_t> versions_of_inputs(const ParamShard& shard) {
  const Operands operands = in_place(shard);
  std::vector<uint64_t> versions = {operands.gradient->version()};
  for (const OffloadBuffer* store : operands.before) versions.push_back(store->version());
  return versions;
}

// A formula is nothing but floats.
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
      guesses_(model.param_shards().size()),
      cores_(model.policy(), worker_core_share(model)),
      worker_(cores_) {
  if (std::ranges::all_of(model.param_shards(),
                          [](const ParamShard& shard) { return shard.spares().empty(); })) {
    log_warning("super_offload has no effect, since this optimizer cannot update a tensor before the step");
  }
}

void SuperOffload::expect(const optim::Schedule::Values& now, float gradient_scale) {
  abandon();
  expected_scale_ = gradient_scale;
  if (last_step_clipped_) return;
  for (const ParamShard& shard : model_.param_shards()) {
    if (shard.spares().empty()) continue;
    guesses_[model_.index_of(shard)] = {optimizer_.rule(shard.spec(), now, shard.steps + 1)};
  }
}

void SuperOffload::start(ParamShard& shard) {
  if (std::optional<Guess>& guess = guesses_[model_.index_of(shard)]) {
    guess->versions = launch(shard, guess->rule, *expected_scale_);
  }
}

std::vector<uint64_t> SuperOffload::launch(const ParamShard& shard, const optim::Rule& rule,
                                           float gradient_scale) {
  Operands operands = in_place(shard);
  for (size_t i = 0; i < operands.after.size(); ++i) operands.after[i] = &shard.spares()[i];
  operands.weight = nullptr;
  worker_.start(update_visit(shard, operands, rule, gradient_scale));
  return versions_of_inputs(shard);
}

bool SuperOffload::was_right(const ParamShard& shard, const optim::Rule& rule) const {
  const std::optional<Guess>& guess = guesses_[model_.index_of(shard)];
  return guess && guess->versions == versions_of_inputs(shard) &&
         same_bits(guess->rule.formula, rule.formula);
}

std::vector<ParamShard*> SuperOffload::commit(std::span<ParamShard* const> param_shards,
                                              const optim::Schedule::Values& now, float gradient_scale) {
  last_step_clipped_ = expected_scale_ && expected_scale_ != gradient_scale;
  if (last_step_clipped_) abandon();
  std::vector<ParamShard*> left, taken;
  double guessed_right = 0;
  // Backward's order, in which the worker finishes them.
  for (auto place = param_shards.rbegin(); place != param_shards.rend(); ++place) {
    ParamShard& shard = **place;
    const optim::Rule rule = optimizer_.rule(shard.spec(), now, shard.steps + 1);
    if (was_right(shard, rule)) {
      ++guessed_right;
    } else if (!shard.spares().empty() && cores_.worker_threads() > thread_count()) {
      launch(shard, rule, gradient_scale);
    } else {
      left.push_back(&shard);
      continue;
    }
    taken.push_back(&shard);
  }
  std::vector<Visit> installs;
  for (ParamShard* shard : taken) {
    ++shard->steps;
    const Operands operands = in_place(*shard);
    for (size_t i = 0; i < operands.before.size(); ++i) std::swap(*operands.before[i], shard->spares()[i]);
    installs.push_back(copy_over(shard->store(kWeight), shard->store(kMaster)));
  }
  for_each_chunk(installs);
  share_kept_ = guessed_right / static_cast<double>(std::max<size_t>(1, param_shards.size()));
  std::ranges::reverse(left);
  return left;
}

void SuperOffload::abandon() {
  worker_.skip_waiting();
  std::ranges::fill(guesses_, std::nullopt);
  expected_scale_.reset();
}

}  // namespace shoal::zero
