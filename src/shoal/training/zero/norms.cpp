#include "shoal/training/zero/norms.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/layout/shares.h"
#include "shoal/training/optim/elementwise.h"

namespace shoal::zero {
namespace {

void add_norm_ops(std::vector<ChunkedOp>& ops, std::span<const layout::Range> runs, OffloadBuffer& buffer,
                  const at::Tensor& sum) {
  for (const layout::Range run : runs) {
    ops.push_back({{{&buffer, Access::Mode::Read}},
                   run,
                   buffer.device(),
                   [sum](layout::Range /*chunk*/, std::span<const at::Tensor> values) {
                     optim::add_squares(values[0], sum);
                   }});
  }
}

}  // namespace

std::vector<layout::Range> owned_ranges(const ShardedModel& model, const ParamShard& shard) {
  if (model.groups().index(shard.key().replicated) != 0) return {};
  std::vector<layout::Range> runs =
      layout::first_held(shard.spec(), model.groups().index(shard.key().split), shard.range());
  for (layout::Range& run : runs) run = {run.begin - shard.range().begin, run.end - shard.range().begin};
  return runs;
}

std::vector<double> local_squared_norms(const ShardedModel& model, std::span<const ShardState> tensors) {
  const at::Tensor on_host = at::zeros({std::ssize(tensors)}, at::kDouble);
  at::Tensor on_gpu;
  std::vector<ChunkedOp> ops;
  for (int64_t i = 0; i < std::ssize(tensors); ++i) {
    OffloadBuffer& buffer = tensors[i].shard->buffer(tensors[i].state);
    if (!buffer.device().is_cpu() && !on_gpu.defined()) on_gpu = at::zeros_like(on_host, buffer.device());
    add_norm_ops(ops, owned_ranges(model, *tensors[i].shard), buffer,
                 (buffer.device().is_cpu() ? on_host : on_gpu)[i]);
  }
  for_each_chunk(ops);
  if (on_gpu.defined()) on_host.add_(on_gpu.cpu());
  return {on_host.data_ptr<double>(), on_host.data_ptr<double>() + on_host.numel()};
}

void local_squared_norm(const ShardedModel& model, const ParamShard& shard, const at::Tensor& values,
                        const at::Tensor& sum) {
  OffloadBuffer buffer(values);
  std::vector<ChunkedOp> ops;
  add_norm_ops(ops, owned_ranges(model, shard), buffer, sum.zero_());
  for_each_chunk(ops);
}

}  // namespace shoal::zero
