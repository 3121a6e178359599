// Times the optimizer step alone, in one process, on a model's shapes with random gradients.
// Usage: bench_optimizer MODEL adamw|muon STEPS
#include <ATen/ATen.h>

#include <iostream>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/resources.h"
#include "shoal/core/stopwatch.h"
#include "shoal/models/model.h"
#include "shoal/training/zero/zero_optimizer.h"

namespace shoal {
namespace {

// A GPU only queues its work, and a copy to the host waits for the queue.
void wait_for_device() { at::zeros({1}, accelerator::options(DType::Fp32)).cpu(); }

Json time_steps(const std::string& name, bool muon, int steps) {
  accelerator::configure_process(threads_for_rank({}));
  const models::Model model({.name = name});
  const optim::Optimizer optimizer({.kind = muon ? config::OptimizerKind::Muon : config::OptimizerKind::AdamW,
                                    .weight_decay = 0.01,
                                    .momentum = 0.95});
  zero::ShardedModel sharded(model.parameters().units(), {}, optimizer,
                             {layout::DeviceMesh(), comm::single_rank()});
  sharded.load([&](const layout::TensorSpec& spec, layout::Range range) { return model.read(spec, range); });

  zero::ZeroOptimizer zero_optimizer(sharded, optimizer);
  Json times;
  for (int step = 0; step < steps; ++step) {
    for (const zero::ParamShard& shard : sharded.param_shards()) {
      const at::Tensor& gradient = shard.parameter().gradient_sink();
      if (step == 0 || muon) gradient.normal_(0, 1e-3);  // Muon leaves its update in the gradient's place.
    }
    wait_for_device();
    Stopwatch watch;
    const zero::GradientStats gradient_stats = zero_optimizer.gradient_stats(1, 1);
    const double survey_seconds = watch.lap();
    zero_optimizer.step(gradient_stats, {.lr = 1e-5, .muon_lr = 1e-4, .beta1 = 0.9, .beta2 = 0.999});
    wait_for_device();
    const double update_seconds = watch.lap();
    times["update_seconds"].push_back(update_seconds);
    times["step_seconds"].push_back(survey_seconds + update_seconds);
  }
  return times;
}

}  // namespace
}  // namespace shoal

int main(int argc, char** argv) {
  try {
    shoal::require(argc == 4, "usage: bench_optimizer MODEL adamw|muon STEPS");
    std::cout << shoal::time_steps(argv[1], std::string_view(argv[2]) == "muon", std::stoi(argv[3])) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
