#include "shoal/training/zero/squares.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/layout/shares.h"
#include "shoal/training/optim/elementwise.h"

namespace shoal::zero {
namespace {

void add_visits(std::vector<Visit>& visits, std::span<const layout::Range> runs, Store& store,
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

std::vector<layout::Range> counted_runs(const ShardedModel& model, const Piece& piece) {
  const layout::Mesh& mesh = model.policy().mesh;
  const int rank = model.world().rank();
  if (mesh.replica_of(rank) != 0) return {};
  std::vector<layout::Range> runs =
      layout::first_held(piece.spec(), mesh.tensor_rank_of(rank), piece.range());
  for (layout::Range& run : runs) run = {run.begin - piece.range().begin, run.end - piece.range().begin};
  return runs;
}

std::vector<double> shares_of_squares(const ShardedModel& model, std::span<const Measured> tensors) {
  const at::Tensor on_host = at::zeros({std::ssize(tensors)}, at::kDouble);
  at::Tensor on_gpu;
  std::vector<Visit> visits;
  for (int64_t i = 0; i < std::ssize(tensors); ++i) {
    Store& store = tensors[i].piece->store(tensors[i].field);
    if (!store.home().is_cpu() && !on_gpu.defined()) on_gpu = at::zeros_like(on_host, store.home());
    add_visits(visits, counted_runs(model, *tensors[i].piece), store,
               (store.home().is_cpu() ? on_host : on_gpu)[i]);
  }
  sweep(visits);
  if (on_gpu.defined()) on_host.add_(on_gpu.cpu());
  return {on_host.data_ptr<double>(), on_host.data_ptr<double>() + on_host.numel()};
}

void measure_squares(const ShardedModel& model, const Piece& piece, const at::Tensor& values,
                     const at::Tensor& sum) {
  Store store(values);
  std::vector<Visit> visits;
  add_visits(visits, counted_runs(model, piece), store, sum.zero_());
  sweep(visits);
}

}  // namespace shoal::zero
