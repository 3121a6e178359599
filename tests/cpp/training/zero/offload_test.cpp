#include <gmock/gmock.h>

#include <random>

#include "shoal/core/parallel.h"
#include "shoal/core/resources.h"
#include "shoal/training/zero/worker.h"
#include "shoal/training/zero/zero_optimizer.h"
#include "support/scratch.h"

namespace shoal::zero {
namespace {

using Mode = Access::Mode;

Policy on_disk(const fs::path& folder) {
  return {.dtype = DType::Bf16,
          .offload = {.optimizer = {Tier::Disk, folder},
                      .weights = {Tier::Disk, folder / "deeper" / "still"},
                      .disk = {.parts_in_flight = 3, .block_bytes = 73 * swap::kAlignment}}};
}

at::Tensor contents(OffloadBuffer& stored) {
  at::Tensor values = at::empty({stored.size()}, stored.type());
  for_each_chunk(copy_out(stored, values));
  return values;
}

TEST(OffloadBuffer, OnDiskItBehavesAsAnArrayOfAnySize) {
  const testing::ScratchFolder folder;
  OffloadAllocator allocator(on_disk(folder.path()));
  std::vector<OffloadBuffer> buffers;
  for (const int64_t size : {int64_t{0}, int64_t{1}, int64_t{1025}, 3 * layout::kChunkElements + 77}) {
    buffers.insert(buffers.end(), {allocator.allocate_state(Tier::Disk, size),
                                   allocator.allocate_weights(size, DType::Bf16)});
  }
  allocator.secure_space();
  std::vector<at::Tensor> expected;
  expected.reserve(buffers.size());
  for (const OffloadBuffer& stored : buffers) expected.push_back(at::zeros({stored.size()}, stored.type()));

  std::mt19937_64 random(5);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (int round = 0; round < 4; ++round) {
    std::vector<ChunkedOp> ops;
    for (size_t i = 0; i < buffers.size(); ++i) {
      const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random() % (most + 1)); };
      const int64_t first = up_to(buffers[i].size() / 4),
                    end = buffers[i].size() - up_to(buffers[i].size() / 4);
      const at::Tensor values = at::arange(first, end, at::kFloat).mul_(round + 1).sin_();
      expected[i].slice(0, first, end).copy_(values);
      ops.push_back(copy_in(buffers[i], values, first));
    }
    for_each_chunk(ops);
    for (size_t i = 0; i < buffers.size(); ++i) ASSERT_TRUE(contents(buffers[i]).equal(expected[i])) << i;
  }
}

TEST(OffloadBuffer, TooLittleSpaceIsFoundFirst) {
  const testing::ScratchFolder folder;
  OffloadAllocator allocator(on_disk(folder.path()));
  allocator.allocate_state(Tier::Disk, int64_t{1} << 50);
  EXPECT_THAT([&] { allocator.secure_space(); },
              testing::is_rejected_with("needs 4096.0 TiB for each rank, but only"));
}

TEST(OffloadBuffer, AnFp32WeightOfA16BitModelIsNotRounded) {
  const testing::ScratchFolder folder;
  ops::Parameter parameter({.name = "bias", .shape = {5}, .keeps_fp32 = true});
  const nn::UnitSpec unit{"all", {&parameter}};
  const optim::Optimizer optimizer({.kind = config::OptimizerKind::Sgd});
  Policy policy = on_disk(folder.path());
  policy.keep_weights = false;
  ShardedModel model({&unit, 1}, policy, optimizer, {policy.mesh, comm::single_rank()});
  const at::Tensor values = at::full({5}, 1.001F);
  model.load([&](const layout::TensorSpec&, layout::Range) -> const at::Tensor& { return values; });
  EXPECT_TRUE(model.param_shards()[0].read(kMaster, {0, 5}).to(at::kFloat).equal(values));
}

ChunkedOp doubling(OffloadBuffer& stored, const std::function<void()>& before) {
  return {{{&stored, Mode::ReadWrite}},
          {0, stored.size()},
          at::kCPU,
          [before](layout::Range /*chunk*/, std::span<const at::Tensor> values) {
            before();
            values[0].mul_(2);
          }};
}

TEST(Worker, WhoeverNeedsItsBufferWaitsAndGetsItsFailure) {
  const CoreSplit cores({}, 0);
  Worker slow(cores), quick(cores);
  OffloadBuffer stored(at::ones({3}));
  slow.start(doubling(stored, [] { std::this_thread::sleep_for(std::chrono::milliseconds(30)); }));
  quick.start(doubling(stored, [] {}));
  EXPECT_TRUE(contents(stored).equal(at::full({3}, 4.0F)));
  slow.start(doubling(stored, [] { reject("broken"); }));
  quick.start(doubling(stored, [] {}));
  EXPECT_THAT([&] { contents(stored); }, testing::is_rejected_with("broken"));
}

TEST(Worker, GetsItsShareOfTheCoresUntilItEnds) {
  const std::vector<int> all = cores_of(0);
  const int threads = thread_count();
  if (threads < 2 || all.size() < 2) GTEST_SKIP() << "needs two cores";
  {
    const CoreSplit cores({.offload = {.worker_core_share = 0.5}}, 0);
    Worker worker(cores);
    OffloadBuffer stored(at::ones({1}));
    std::vector<int> both;
    int worker_threads = 0;
    worker.start(doubling(stored, [&] {
      both = cores_of(0);
      worker_threads = thread_count();
    }));
    stored.wait_for_worker();
    EXPECT_EQ(worker_threads, threads / 2);
    EXPECT_EQ(thread_count(), threads - threads / 2);
    std::ranges::copy(cores_of(0), std::back_inserter(both));
    EXPECT_THAT(both, ::testing::UnorderedElementsAreArray(all));
  }
  EXPECT_EQ(cores_of(0), all);
  EXPECT_EQ(thread_count(), threads);
}

// One weight under plain SGD, which starts at zero and so ends at minus the rate times its gradient.
class Speculating : public ::testing::TestWithParam<std::tuple<int, Tier>> {
 protected:
  void backward(float gradient) {
    FlatBuffer& buffer = model_.units()[0].front();
    buffer.prepare_gradients();
    parameter_.gradient_sink().add_(gradient);
    buffer.start_reduce(stream_, /*last_micro_batch=*/true);
    buffer.finish_reduce();
  }

  void expect_step(double rate, float weight, double kept) {
    zero_optimizer_.step(zero_optimizer_.gradient_stats(1, 0), {.lr = rate});
    EXPECT_TRUE(shard().read(kWeight, kAll).equal(at::full({kAll.size()}, weight)));
    EXPECT_EQ(zero_optimizer_.speculation_kept(), kept);
  }

  ParamShard& shard() { return model_.param_shards()[0]; }
  ZeroOptimizer& zero_optimizer() { return zero_optimizer_; }

  static constexpr layout::Range kAll{0, 35};

 private:
  testing::ScratchFolder folder_;
  ops::Parameter parameter_{{.name = "weight", .shape = {5, 7}}};
  nn::UnitSpec unit_{"all", {&parameter_}};
  optim::Optimizer optimizer_{{.kind = config::OptimizerKind::Sgd}};
  config::TrainSettings settings_{
      .zero_stage = std::get<0>(GetParam()),
      .dtype = DType::Fp32,
      .offload = {.optimizer = {std::get<1>(GetParam()), folder_.path()}, .speculate = true}};
  ShardedModel model_{{&unit_, 1}, Policy::from(settings_, {}), optimizer_, {settings_, comm::single_rank()}};
  ZeroOptimizer zero_optimizer_{model_, optimizer_};
  accelerator::SideStream stream_;
};

TEST_P(Speculating, AnUpdateIsKeptOnlyIfNothingHasChangedSince) {
  const auto speculate_from = [&](float gradient) {
    zero_optimizer().prepare_step({.lr = 1}, 1);
    backward(gradient);
  };
  speculate_from(1);
  expect_step(1, -1, 1);
  speculate_from(1);
  expect_step(2, -3, 0);
  speculate_from(1);
  shard().write(kGradient, kAll, at::full({kAll.size()}, 4.0F));
  EXPECT_DOUBLE_EQ(zero_optimizer().gradient_stats(1, 0).norm, 4 * std::sqrt(kAll.size()));
  shard().parameter().gradient_sink();  // gradient_stats cleared the flag that marks it as used.
  expect_step(1, -7, 0);
  speculate_from(1);
  shard().assign(kAll, at::full({kAll.size()}, 10.0F));
  expect_step(1, 9, 0);
  speculate_from(1);
  backward(2);
  expect_step(1, 6, 1);
}

INSTANTIATE_TEST_SUITE_P(StagesAndTiers, Speculating,
                         ::testing::Combine(::testing::Values(1, 2),
                                            ::testing::Values(Tier::Host, Tier::Disk)));

}  // namespace
}  // namespace shoal::zero
