#include "shoal/training/zero/squares.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/layout/shares.h"
#include "shoal/training/optim/elementwise.h"

namespace shoal::zero {
namespace {

void add_visits(std::vector<Visit>& visits, std::span<const layout::Range> runs, OffloadBuffer& store,
                const at::Tensor& sum) {
  for (const layout::Range run : runs) {
    visits.push_back({{{&store, Access::Mode::Read}},
                      run,
                      store.home(),
                      [sum](layout::Range /*chunk*/, std::span<const at::Tensor> values) {
                        optim::add_squares(values[0], sum);
                      }});
  }
}

}  // namespace

std::vector<layout::Range> counted_runs(const ShardedModel& model, const ParamShard& shard) {
  const layout::Mesh& mesh = model.policy().mesh;
  const int rank = model.world().rank();
  if (mesh.replica_of(rank) != 0) return {};
  std::vector<layout::Range> runs =
      layout::first_held(shard.spec(), mesh.tensor_rank_of(rank), shard.range());
  for (layout::Range& run : runs) run = {run.begin - shard.range().begin, run.end - shard.range().begin};
  return runs;
}

std::vector<double> shares_of_squares(const ShardedModel& model, std::span<const Measured> tensors) {
  const at::Tensor on_host = at::zeros({std::ssize(tensors)}, at::kDouble);
  at::Tensor on_gpu;
  std::vector<Visit> visits;
  for (int64_t i = 0; i < std::ssize(tensors); ++i) {
    OffloadBuffer& store = tensors[i].shard->store(tensors[i].field);
    if (!store.home().is_cpu() && !on_gpu.defined()) on_gpu = at::zeros_like(on_host, store.home());
    add_visits(visits, counted_runs(model, *tensors[i].shard), store,
               (store.home().is_cpu() ? on_host : on_gpu)[i]);
  }
  for_each_chunk(visits);
  if (on_gpu.defined()) on_host.add_(on_gpu.cpu());
  return {on_host.data_ptr<double>(), on_host.data_ptr<double>() + on_host.numel()};
}

void measure_squares(const ShardedModel& model, const ParamShard& shard, const at::Tensor& values,
                     const at::Tensor& sum) {
  OffloadBuffer store(values);
  std::vector<Visit> visits;
  add_visits(visits, counted_runs(model, shard), store, sum.zero_());
  for_each_chunk(visits);
}

}  // namespace shoal::zero
