// Times Shoal's all-reduce on two ranks, which it starts and binds as `--ranks 2` does.
// Usage: bench_collectives BATCHES [BYTES CALLS]...
#include <ATen/ATen.h>

#include "shoal/backend/comm/world.h"
#include "shoal/core/rank_environment.h"
#include "shoal/frontends/launch/local.h"
#include "shoal/frontends/launch/report.h"
#include "time_all_reduce.h"

int main(int argc, char** argv) {
  using namespace shoal;
  try {
    const std::vector<std::string> arguments(argv, argv + argc);
    if (!rank_from_environment()) return launch::run_local_ranks(2, arguments);
    const std::shared_ptr<comm::Communicator> world = comm::join_world();
    for (int size = 2; size + 1 < argc; size += 2) {
      const at::Tensor values = at::empty({std::stol(arguments[size]) / 4});
      bench::time_all_reduce(
          std::span(values.data_ptr<float>(), values.numel()), world->rank(), std::stoi(arguments[1]),
          std::stoi(arguments[size + 1]),
          [&] { world->all_reduce(values, comm::Reduction::Sum, "the benchmark"); },
          [&] { world->barrier("a batch"); });
    }
    return 0;
  } catch (const std::exception& error) {
    return launch::report_failure(error);
  }
}
