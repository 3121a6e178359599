// usage: time_collectives RANKS
// Prints the median time of fp32 collectives between RANKS processes. Sizes are those of the whole tensor.
#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "shoal/base/rank_environment.h"
#include "shoal/comm/world.h"
#include "shoal/launch/failure.h"
#include "shoal/launch/local.h"

namespace shoal {
namespace {

void measure(comm::Communicator& world, const char* name, int64_t bytes, const std::function<void()>& call) {
  std::vector<double> seconds(std::clamp<int64_t>((1 << 30) / bytes, 15, 50'000));
  for (double& sample : seconds) {
    const auto start = std::chrono::steady_clock::now();
    call();
    sample = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(seconds.begin(), seconds.end());
  const double median = seconds[seconds.size() / 2];
  if (world.rank() != 0) return;
  std::printf("%-15s %10ld B %10.2f us %6.1f GB/s\n", name, bytes, median * 1e6, bytes / median / 1e9);
}

void measure_all(comm::Communicator& world) {
  for (const int64_t bytes : {4 << 10, 1 << 20, 14'000'000, 64 << 20}) {
    const at::Tensor whole = at::zeros({world.size(), bytes / 4 / world.size()});
    const at::Tensor part = whole[world.rank()];
    measure(world, "all-reduce", bytes, [&] { world.all_reduce(whole, comm::Reduction::Sum, "timing"); });
    measure(world, "all-gather", bytes, [&] { world.all_gather(whole, part, "timing"); });
    measure(world, "reduce-scatter", bytes, [&] { world.reduce_scatter(part, whole, "timing"); });
  }
}

}  // namespace
}  // namespace shoal

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv, argv + argc);
    if (!shoal::rank_from_environment()) {
      return shoal::launch::run_local_ranks(std::stoi(arguments.at(1)), arguments);
    }
    shoal::measure_all(*shoal::comm::join_world());
    return 0;
  } catch (const std::exception& error) {
    return shoal::launch::report_failure(error);
  }
}
