// One rank, through the public headers. tests/python/frontends/test_library.py runs the examples on several.
#include "shoal/trainer.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>

#include <atomic>
#include <thread>

#include "support/scratch.h"

namespace shoal {
namespace {

using testing::is_rejected_with;

constexpr int64_t kWidth = 13, kMicroBatches = 2;
constexpr double kRate = 0.05, kMomentum = 0.5, kClip = 0.4;

const Ranks& ranks() {
  static const Ranks joined;
  return joined;
}

// The same for the same key, and exact in bf16.
at::Tensor values(uint64_t key, at::IntArrayRef shape) {
  return (at::randn(shape, at::detail::createCPUGenerator(key)) / 3).to(at::kBFloat16).to(at::kFloat);
}

at::Tensor inputs(int64_t step, int64_t micro_batch) {
  return values(100 + 10 * step + micro_batch, {3, kWidth});
}

struct Weights {
  at::Tensor inner = values(1, {kWidth, kWidth}).requires_grad_();
  at::Tensor head = values(2, {5, kWidth}).requires_grad_();

  at::Tensor block(const at::Tensor& x) const { return at::linear(x, inner).tanh(); }
  at::Tensor loss(const at::Tensor& hidden) const {
    return (at::linear(hidden, head).to(at::kFloat) - 1).square().mean();
  }
};

// Clipped SGD with momentum, written out.
struct PlainRun : Weights {
  // Returns the loss and the gradient's norm.
  std::pair<double, double> step() {
    at::Tensor mean = at::zeros({});
    for (int64_t i = 0; i < kMicroBatches; ++i) mean = mean + loss(block(inputs(steps, i))) / kMicroBatches;
    mean.backward();
    const at::NoGradGuard no_graph;
    const double norm = at::cat({inner.grad().flatten(), head.grad().flatten()}).norm().item<double>();
    for (const auto& [weight, momentum] :
         {std::pair(inner, inner_momentum), std::pair(head, head_momentum)}) {
      weight.sub_(kRate * momentum.mul_(kMomentum).add_(weight.grad() * std::min(1.0, kClip / norm)));
      weight.mutable_grad().reset();
    }
    ++steps;
    return {mean.item<double>(), norm};
  }

  at::Tensor inner_momentum = at::zeros_like(inner), head_momentum = at::zeros_like(head);
  int64_t steps = 0;
};

struct Job : Weights {
  explicit Job(const std::string& keys = "")
      : trainer(ranks(), {.shared = {{"head", head}}, .blocks = {{{"inner", inner}}}}, config(keys), 10) {}

  // SWAP stands for a folder.
  fs::path config(std::string keys) const {
    for (size_t at = keys.find("SWAP"); at != std::string::npos; at = keys.find("SWAP")) {
      keys.replace(at, 4, concat(folder.path() / "swap"));
    }
    return folder.write(
        "ds.json",
        concat("gradient_accumulation_steps: ", kMicroBatches, ", gradient_clipping: ", kClip,
               ", optimizer: {type: SGD, params: {lr: ", kRate, ", momentum: ", kMomentum, "}}, ", keys));
  }

  at::Tensor forward(int64_t micro_batch) {
    const at::Tensor x = inputs(trainer.steps_taken(), micro_batch).to(ranks().device(), trainer.dtype());
    return loss(trainer.run_block(0, [&] { return block(x); }));
  }

  Trainer::Step step() {
    return trainer.step([&](int64_t micro_batch) { return forward(micro_batch); });
  }

  // The weights are compared by how far they have moved.
  void expect_to_follow(PlainRun& plain, int steps, double tolerance = 1e-5) {
    for (int i = 0; i < steps; ++i) {
      const auto [mean, norm] = plain.step();
      const Trainer::Step taken = step();
      EXPECT_GT(norm, kClip);
      EXPECT_NEAR(taken.loss, mean, tolerance * mean);
      EXPECT_NEAR(taken.gradient_norm, norm, tolerance * norm);
      EXPECT_EQ(taken.learning_rate, kRate);
    }
    const Weights start;
    for (const auto& [name, wanted, first] :
         {std::tuple("inner", plain.inner, start.inner), std::tuple("head", plain.head, start.head)}) {
      const double error = (trainer.read(name).cpu() - wanted).norm().item<double>();
      EXPECT_LT(error, tolerance * (wanted - first).norm().item<double>()) << name;
    }
  }

  testing::ScratchFolder folder;
  Trainer trainer;
};

constexpr const char* kOnDisk =
    R"(zero_optimization: {stage: 3, offload_param: {device: nvme, nvme_path: SWAP, buffer_count: 3},
    offload_optimizer: {device: nvme, nvme_path: SWAP, buffer_count: 3}})";

TEST(Trainer, MatchesPlainSgdWhereverItsStateRests) {
  for (const char* keys :
       {"", kOnDisk, "zero_optimization: {stage: 2, offload_optimizer: {super_offload: true}}"}) {
    SCOPED_TRACE(keys);
    PlainRun plain;
    Job(keys).expect_to_follow(plain, 3);
  }
}

TEST(Trainer, InBf16KeepsFp32Masters) {
  PlainRun plain;
  Job job("bf16: {enabled: true}");
  job.expect_to_follow(plain, 3, 2e-2);
  const at::Tensor master = job.trainer.read("inner");
  EXPECT_EQ(job.inner.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(master.to(at::kBFloat16).equal(job.inner));
  EXPECT_FALSE(master.equal(job.inner.to(at::kFloat)));
}

TEST(Trainer, AStepThatThrowsLeavesNoTrace) {
  for (const char* keys : {"", kOnDisk}) {
    SCOPED_TRACE(keys);
    Job job(keys);
    const auto fail_second = [&](const std::function<at::Tensor(at::Tensor)>& spoil) {
      job.trainer.step([&](int64_t i) { return i == 0 ? job.forward(i) : spoil(job.forward(i)); });
    };
    const auto in_block = [&](const at::Tensor&) {
      return job.trainer.run_block(0, []() -> at::Tensor { throw std::range_error("mine"); });
    };
    EXPECT_THROW(fail_second(in_block), std::range_error);
    // Backward needs the result of exp.
    EXPECT_THROW(fail_second([](const at::Tensor& loss) { return loss.exp().mul_(2); }), c10::Error);
    EXPECT_THAT([&] { fail_second([](const at::Tensor& loss) { return loss.repeat(2); }); },
                is_rejected_with("one value"));
    EXPECT_THAT([&] { fail_second([&](const at::Tensor&) { return job.trainer.read("head"); }); },
                is_rejected_with("only run_block"));
    PlainRun plain;
    job.expect_to_follow(plain, 2);
  }
}

TEST(Trainer, SkipsNonFiniteStepsAndGivesUpAtTheFifth) {
  Job job;
  const auto overflow = [&] { return job.trainer.step([&](int64_t i) { return job.forward(i) / 0; }); };
  for (int step = 1; step < 5; ++step) EXPECT_TRUE(overflow().skipped);
  EXPECT_THAT(overflow, ::testing::ThrowsMessage<Error>(::testing::HasSubstr("5 steps in a row")));
  EXPECT_EQ(job.trainer.steps_taken(), 5);
  EXPECT_TRUE(job.trainer.read("inner").cpu().equal(Weights().inner));
}

TEST(Trainer, NamesWhatIsWrongWithAModelOrACall) {
  Job job(kOnDisk);
  const Weights other;
  const auto refuses = [&](const char* words, const Trainer::Model& model, const char* keys = "",
                           int64_t steps = 1) {
    EXPECT_THAT([&] { Trainer(ranks(), model, job.config(keys), steps); }, is_rejected_with(words));
  };
  refuses("two parameters are named a", {.shared = {{"a", other.head}, {"a", other.inner}}});
  refuses("b is another parameter's tensor",
          {.shared = {{"a", other.head}}, .blocks = {{{"b", other.head}}}});
  refuses("a must be a leaf", {.shared = {{"a", other.head * 2}}});
  refuses("nothing to train", {.shared = {{"a", at::ones({2})}}});
  refuses("total_steps is 0", {.shared = {{"a", other.head}}}, "", 0);
  refuses("zero_optimization.stage is 4", {.shared = {{"a", other.head}}}, "zero_optimization: {stage: 4}");

  Trainer& trainer = job.trainer;
  const auto nothing = [] { return at::Tensor(); };
  EXPECT_THAT([&] { trainer.run_block(0, nothing); }, is_rejected_with("from a function given to step()"));
  EXPECT_THAT([&] { trainer.evaluate([&] { return trainer.run_block(1, nothing); }); },
              is_rejected_with("no block 1"));
  EXPECT_THAT([&] { trainer.read("tail"); }, is_rejected_with("no parameter named tail"));
  EXPECT_THAT([&] { trainer.load(job.folder.path() / "missing"); },
              is_rejected_with("there is no checkpoint"));
  const at::Tensor loss = trainer.evaluate([&] { return job.forward(0); });
  EXPECT_FALSE(loss.requires_grad());
  EXPECT_TRUE(loss.cpu().allclose(other.loss(other.block(inputs(0, 0)))));
}

TEST(Trainer, SavesOverACheckpointWithoutAGapButOverNothingElse) {
  PlainRun plain;
  Job first, second(kOnDisk);
  first.expect_to_follow(plain, 2);
  EXPECT_THAT([&] { first.trainer.save(first.folder.path()); }, is_rejected_with("is not a checkpoint"));
  EXPECT_TRUE(fs::exists(first.folder.path() / "ds.json"));

  const fs::path saved = first.folder.path() / "saved";
  first.trainer.save(saved);
  std::atomic<bool> went_missing = false;
  {
    const std::jthread watcher([&](const std::stop_token& stop) {
      while (!stop.stop_requested() && !went_missing) went_missing = !fs::exists(saved);
    });
    for (int again = 0; again < 3; ++again) first.trainer.save(saved);
  }
  EXPECT_FALSE(went_missing);
  EXPECT_EQ(std::distance(fs::directory_iterator(first.folder.path()), {}), 2);
  second.trainer.load(saved);
  second.expect_to_follow(plain, 1);
}

// After one step the mean gradient is the only one, and Adam moves each weight by the rate against its sign.
TEST(Trainer, EndsWithZenFlowsPendingUpdate) {
  const testing::ScratchFolder folder;
  const fs::path config = folder.write("ds.json", R"(optimizer: {type: AdamW, params: {lr: 0.05, eps: 1e-12}},
      zero_optimization: {stage: 2, zenflow: {update_interval: 4, overlap_step: true}})");
  const Weights plain;
  plain.loss(plain.block(inputs(0, 0))).backward();
  const at::Tensor wanted = plain.inner.detach() - kRate * plain.inner.grad().sign();
  for (const int64_t total_steps : {1, 5}) {
    const Weights own;
    Trainer trainer(ranks(), {.shared = {{"head", own.head}, {"inner", own.inner}}}, config, total_steps);
    trainer.step([&](int64_t) { return own.loss(own.block(inputs(0, 0).to(ranks().device()))); });
    EXPECT_TRUE(at::allclose(trainer.read("inner").cpu(), wanted, 0, 1e-6));
    EXPECT_EQ(at::allclose(own.inner.cpu(), wanted, 0, 1e-6), total_steps == 1);
    EXPECT_TRUE(at::allclose(trainer.evaluate([&] { return own.inner.clone(); }).cpu(), wanted, 0, 1e-6));
  }
}

}  // namespace
}  // namespace shoal
