#include "shoal/training/zero/update.h"

#include <algorithm>
#include <cmath>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/layout/balance.h"
#include "shoal/core/parallel.h"
#include "shoal/training/zero/gather_full.h"
#include "shoal/training/zero/norms.h"

namespace shoal::zero {
namespace {

using Mode = Access::Mode;

// A parameter whose gradient buffer holds an update direction, which is yet to be transformed and applied.
struct Pending {
  ParamShard* shard;
  kernels::Descend descent;
};

// Adds a buffer to the operation, once, and returns its index among the values that `work` gets.
size_t use(ChunkedOp& op, OffloadBuffer* buffer, Mode mode) {
  const auto known = std::ranges::find(op.accesses, buffer, &Access::buffer);
  const size_t place = known - op.accesses.begin();
  if (known == op.accesses.end()) {
    op.accesses.push_back({buffer, mode});
  } else if (known->mode != mode) {
    known->mode = Mode::ReadWrite;
  }
  return place;
}

void scale_by_trust(const ShardedModel& model, const optim::Optimizer& optimizer,
                    std::span<Pending> pending) {
  if (pending.empty()) return;
  std::vector<ShardState> tensors;
  for (const Pending& item : pending) {
    tensors.insert(tensors.end(), {{item.shard, kMaster}, {item.shard, kGradient}});
  }
  std::vector<double> squares = local_squared_norms(model, tensors);
  comm::all_reduce_numbers<double>(model.world(), squares, comm::Reduction::Sum, "trust ratios");
  for (size_t i = 0; i < pending.size(); ++i) {
    pending[i].descent.rate *= static_cast<float>(optimizer.trust_ratio(
        pending[i].shard->spec(), std::sqrt(squares[2 * i]), std::sqrt(squares[2 * i + 1])));
  }
}

// Gathers each matrix on one rank, orthogonalizes it there, and scatters the result back to the shards.
void orthogonalize_window(const ShardedModel& model, const optim::Optimizer& optimizer,
                          std::span<const Pending> window) {
  std::vector<double> costs;
  for (const Pending& item : window) costs.push_back(optimizer.orthogonalize_cost(item.shard->spec()));
  const std::vector<int> ranks = layout::balance(costs, model.world().size());
  std::vector<GatherRequest> requests;
  requests.reserve(window.size());
  for (size_t i = 0; i < window.size(); ++i) {
    requests.push_back({window[i].shard, kGradient, {0, window[i].shard->spec().whole_elements()}, ranks[i]});
  }
  const std::vector<at::Tensor> matrices = gather_full(model, requests);
  std::vector<size_t> mine;
  for (size_t i = 0; i < window.size(); ++i) {
    if (matrices[i].defined()) mine.push_back(i);
  }
  const auto work = [&](int64_t i) {
    optimizer.orthogonalize(window[mine[i]].shard->spec(), matrices[mine[i]]);
  };
  // One matrix per thread is faster than parallelizing small products, as long as every thread has one.
  const int64_t side_by_side =
      !accelerator::device().is_cpu() ? 0 : std::ssize(mine) / thread_count() * thread_count();
  parallel_for(side_by_side, work);
  for (int64_t i = side_by_side; i < std::ssize(mine); ++i) work(i);
  scatter_full(model, requests, matrices);
}

void orthogonalize(const ShardedModel& model, const optim::Optimizer& optimizer, std::span<Pending> pending) {
  // Matrices of similar cost are processed together, the same number on each rank, so that no rank idles.
  const auto order = [&](const Pending& item) {
    return std::pair(-optimizer.orthogonalize_cost(item.shard->spec()), item.shard);
  };
  std::sort(pending.begin(), pending.end(),
            [&](const Pending& a, const Pending& b) { return order(a) < order(b); });
  for (std::span<const Pending> rest = pending; !rest.empty();) {
    const int64_t per_rank =
        std::max<int64_t>(1, kWindowElements / rest.front().shard->spec().whole_elements());
    const size_t count = std::min<size_t>(rest.size(), per_rank * model.world().size());
    orthogonalize_window(model, optimizer, rest.first(count));
    rest = rest.subspan(count);
  }
}

}  // namespace

Operands in_place(const ParamShard& shard) {
  Operands operands{.gradient = &shard.buffer(kGradient), .before = {&shard.buffer(kMaster)}};
  for (size_t i = 0; i < shard.rule_states(); ++i)
    operands.before.push_back(&shard.buffer(optimizer_state(i)));
  operands.after = operands.before;
  if (shard.has_master()) operands.weight = &shard.buffer(kWeight);
  return operands;
}

ChunkedOp update_op(const ParamShard& shard, const Operands& operands, const optim::Rule& rule,
                    float gradient_scale) {
  // A rule that only computes a direction writes it over the gradient, and does not change the weight.
  const bool moves = rule.postprocess == optim::Postprocess::None;
  ChunkedOp op{.range = {0, shard.range().size()}, .device = shard.update_device()};
  const size_t gradient = use(op, operands.gradient, moves ? Mode::Read : Mode::ReadWrite);
  std::vector<size_t> before, after;
  for (size_t i = 0; i < operands.before.size(); ++i) {
    before.push_back(use(op, operands.before[i], Mode::Read));
    after.push_back(moves || i > 0 ? use(op, operands.after[i], Mode::Write) : before[0]);
  }
  std::optional<size_t> weight;
  if (moves && operands.weight != nullptr) weight = use(op, operands.weight, Mode::Write);
  op.work = [=](layout::Range /*chunk*/, std::span<const at::Tensor> values) {
    const auto values_at = [&](const std::vector<size_t>& places) {
      optim::Values picked{.master = values[places[0]]};
      for (size_t i = 1; i < places.size(); ++i) picked.state.push_back(values[places[i]]);
      return picked;
    };
    rule.apply(gradient_scale, {values[gradient], values_at(before), values_at(after),
                                weight ? values[*weight] : at::Tensor()});
  };
  return op;
}

void update(const ShardedModel& model, std::span<ParamShard* const> param_shards,
            const optim::Optimizer& optimizer, const optim::Schedule::Values& now, float gradient_scale) {
  std::vector<ChunkedOp> ops;
  std::vector<Pending> to_orthogonalize, to_scale;
  for (ParamShard* shard : param_shards) {
    const optim::Rule rule = optimizer.rule(shard->spec(), now, ++shard->steps);
    ops.push_back(update_op(*shard, in_place(*shard), rule, gradient_scale));
    if (rule.postprocess == optim::Postprocess::Orthogonalize)
      to_orthogonalize.push_back({shard, rule.descent});
    if (rule.postprocess == optim::Postprocess::TrustRatio) to_scale.push_back({shard, rule.descent});
  }
  for_each_chunk(ops);
  orthogonalize(model, optimizer, to_orthogonalize);
  scale_by_trust(model, optimizer, to_scale);
  ops.clear();
  for (const auto* shaped : {&to_orthogonalize, &to_scale}) {
    for (const auto& [shard, descent] : *shaped) {
      Operands operands = in_place(*shard);
      operands.before = operands.after = {operands.before[0]};  // Applying a direction needs no state.
      ops.push_back(update_op(*shard, operands, {{descent}}, 1));
    }
  }
  for_each_chunk(ops);
}

}  // namespace shoal::zero
