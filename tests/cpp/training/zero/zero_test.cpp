// Tests ZeRO on small models of plain ATen operations, whose gradients arrive in grad().
#include <gmock/gmock.h>

#include <deque>

#include "shoal/core/layout/shares.h"
#include "shoal/training/optim/newton_schulz.h"
#include "shoal/training/zero/gather_full.h"
#include "shoal/training/zero/param_coordinator.h"
#include "shoal/training/zero/zero_optimizer.h"
#include "support/kernels.h"
#include "support/ranks.h"
#include "support/scratch.h"

namespace shoal::zero {
namespace {

using layout::Axis;
using layout::DeviceMesh;
using testing::relative_error;
using World = std::shared_ptr<comm::Communicator>;

constexpr int64_t kWidth = 13;
constexpr int64_t kRows = 12;
constexpr int64_t kTokens = 2;  // In each row.
constexpr double kRate = 0.1;
constexpr double kDecay = 0.3;

// Unit 0 holds Input, and Unused, which would decay if it were updated. Unit 1 is frozen. Unit 2 runs twice,
// and only the first row uses its Rare.
enum Name { Input, Unused, Frozen, Twice, Rare, NameCount };

at::Tensor pattern(int64_t seed, at::IntArrayRef shape) {
  return (at::arange(shape[0] * shape[1], at::kFloat) * (1.7 + static_cast<double>(seed))).sin().view(shape) *
         0.4;
}

at::Tensor first_weight(int name) { return pattern(name, {kWidth, kWidth}); }

using Layer = std::function<at::Tensor(const at::Tensor&)>;
using Around = std::function<at::Tensor(size_t unit, const at::Tensor&, const Layer&)>;

at::Tensor loss_of_row(int64_t row, const ops::Tensors& weights, const Around& around, int part = 0,
                       int parts = 1) {
  at::Tensor x = pattern(10 + row, {kTokens, kWidth}).chunk(parts)[part].mm(weights[Input]);
  const Layer twice = [&](const at::Tensor& in) {
    const at::Tensor out = in.mm(weights[Twice]).tanh();
    return row == 0 ? out + in.mm(weights[Rare]) : out;
  };
  x = around(2, x, twice);
  x = around(1, x, [&](const at::Tensor& in) { return in.mm(weights[Frozen]); });
  return around(2, x, twice).square().sum();
}

struct Result {
  ops::Tensors weights;
  std::vector<double> norms;
};

Result train_plainly(int steps) {
  Result result;
  for (int name = 0; name < NameCount; ++name) {
    result.weights.push_back(first_weight(name).requires_grad_(name != Frozen));
  }
  for (int step = 0; step < steps; ++step) {
    for (int64_t row = 0; row < kRows; ++row) {
      loss_of_row(row, result.weights, [](size_t, const at::Tensor& x, const Layer& block) {
        return block(x);
      }).backward();
    }
    double squares = 0;
    for (const int name : {Input, Twice, Rare}) {
      squares += result.weights[name].grad().square().sum().item<double>();
    }
    result.norms.push_back(std::sqrt(squares));
    for (const int name : {Input, Twice, Rare}) {
      at::Tensor& weight = result.weights[name];
      const at::Tensor clipped = weight.grad() / std::max(1.0, result.norms.back());
      weight = (weight * (1 - kRate * kDecay) - kRate * clipped).detach().requires_grad_();
    }
  }
  return result;
}

struct Sharded {
  Sharded(int stage, const World& world)
      : Sharded(Policy::from({.zero_stage = stage, .dtype = DType::Fp32}, {{Axis::Shard, world->size()}}),
                world) {}

  Sharded(const Policy& policy, const World& world)
      : model(make_units(), policy, optimizer, {policy.mesh, world}) {
    model.load([](const layout::TensorSpec& spec, layout::Range range) {
      return first_weight(std::stoi(spec.name)).flatten().slice(0, range.begin, range.end);
    });
  }

  std::vector<nn::UnitSpec> make_units() {
    for (int name = 0; name < NameCount; ++name) {
      parameters.emplace_back(
          layout::TensorSpec{.name = concat(name), .shape = {kWidth, kWidth}, .trainable = name != Frozen});
    }
    return {{"outer", {&parameters[Input], &parameters[Unused]}},
            {"frozen", {&parameters[Frozen]}},
            {"twice", {&parameters[Twice], &parameters[Rare]}}};
  }

  GradientStats step(double loss_scale) {
    ops::Tensors weights;
    for (const ops::Parameter& parameter : parameters) weights.push_back(parameter.value());
    const parallel::ProcessGroups& groups = model.groups();
    const int ranks = groups.mesh().size(layout::kDataAxes);
    for (int64_t row = groups.index(layout::kDataAxes); row < kRows; row += ranks) {
      coordinator.pre_forward(0);
      const at::Tensor loss = loss_of_row(
          row, weights,
          [&](size_t unit, const at::Tensor& x, const Layer& block) {
            coordinator.pre_forward(unit);
            at::Tensor output = block(x);
            coordinator.post_forward(unit);
            return output;
          },
          groups.index(Axis::Sequence), groups.mesh().size(Axis::Sequence));
      coordinator.set_last_micro_batch(row + ranks >= kRows);
      coordinator.backward(coordinator.post_forward(0), {loss}, {at::full({}, row == 0 ? loss_scale : 8.0)});
    }
    const GradientStats gradient_stats = zero_optimizer.gradient_stats(8, 1);
    zero_optimizer.step(gradient_stats, {.lr = kRate});
    return gradient_stats;
  }

  // A collective that gives this rank a whole weight.
  at::Tensor weight(int name) const {
    std::vector<GatherRequest> requests;
    requests.reserve(model.world().size());
    for (int rank = 0; rank < model.world().size(); ++rank) {
      requests.push_back({&model.param_shards()[name], kWeight, {0, kWidth * kWidth}, rank});
    }
    return gather_full(model, requests)[model.world().rank()].view({kWidth, kWidth});
  }

  std::deque<ops::Parameter> parameters;
  optim::Optimizer optimizer{{.kind = config::OptimizerKind::Sgd, .weight_decay = kDecay}};
  ShardedModel model;
  ZeroOptimizer zero_optimizer{model, optimizer};
  ParamCoordinator coordinator{model, true};
};

class EveryLayout : public ::testing::TestWithParam<std::tuple<int, DeviceMesh>> {
 protected:
  static void on_each_rank(const std::function<void(Sharded&)>& body) {
    const auto& [stage, mesh] = GetParam();
    const Policy policy = Policy::from({.zero_stage = stage, .dtype = DType::Fp32}, mesh);
    testing::run_ranks(mesh.size(), [&](const World& world) {
      Sharded sharded(policy, world);
      body(sharded);
    });
  }
};

TEST_P(EveryLayout, MatchesOnePlainProcessAroundASkippedStep) {
  const Result expected = train_plainly(3);
  ASSERT_GT(expected.norms[0], 1) << "clipping must bite";
  on_each_rank([&](Sharded& sharded) {
    for (const double norm : expected.norms) {
      // An infinity on the first rank alone.
      EXPECT_TRUE(sharded.step(std::numeric_limits<double>::infinity()).non_finite.has_value());
      EXPECT_NEAR(sharded.step(8).norm / norm, 1, 1e-5);
    }
    for (int name = 0; name < NameCount; ++name) {
      EXPECT_LT(relative_error(sharded.weight(name), expected.weights[name]), 1e-5) << name;
    }
    EXPECT_EQ(sharded.model.param_shards()[Rare].steps, 3);
    EXPECT_EQ(sharded.model.param_shards()[Unused].steps, 0);
  });
}

TEST_P(EveryLayout, ScattersARangeToEveryReplica) {
  on_each_rank([](Sharded& sharded) {
    const std::vector<GatherRequest> requests = {
        {&sharded.model.param_shards()[Twice], kWeight, {3, 160}, sharded.model.world().size() - 1}};
    const std::vector<at::Tensor> values = gather_full(sharded.model, requests);
    if (values[0].defined()) values[0].neg_();
    scatter_full(sharded.model, requests, values);
    const at::Tensor expected = first_weight(Twice);
    expected.view(-1).slice(0, 3, 160).neg_();
    EXPECT_TRUE(sharded.weight(Twice).equal(expected));
  });
}

INSTANTIATE_TEST_SUITE_P(
    StagesAndMeshes, EveryLayout,
    ::testing::Combine(::testing::Range(0, 4),
                       ::testing::Values(DeviceMesh(), DeviceMesh{{Axis::Shard, 2}},
                                         DeviceMesh{{Axis::Shard, 3}},
                                         DeviceMesh{{Axis::Replicate, 2}, {Axis::Shard, 3}},
                                         DeviceMesh{{Axis::Replicate, 2}, {Axis::Sequence, 2}})));

// Three tensor-parallel ranks' shares of a whole matrix, of a transposed one with two heads of which some
// outputs are copied, and of a stack that is cut by its inputs.
layout::TensorSpec split_spec(int which, int rank) {
  using layout::Style;
  layout::TensorSpec spec = std::array<layout::TensorSpec, 3>{
      {{.shape = {11, 7}},
       {.shape = {5, 26},
        .heads = 2,
        .transposed = true,
        .split =
            {Style::Column, 1, 26, {{{0, 9}, {20, 23}}, {{9, 14}, {23, 26}}, {{14, 20}, {23, 26}}}, rank}},
       {.shape = {3, 17, 10}, .split = {Style::Row, 2, 10, {{{0, 4}}, {{4, 9}}, {{9, 10}}}, rank}}}}[which];
  spec.name = concat(which);
  if (spec.split.cuts()) {
    spec.shape[spec.split.axis] = layout::count_below(spec.split.own(), spec.split.extent);
  }
  return spec;
}

at::Tensor whole_values(const layout::TensorSpec& spec, int64_t seed) {
  return pattern(seed, {spec.whole_elements(), 1}).mul(9).square().sin().view(spec.whole_shape());
}

// What a rank contributes to the gradient: nothing where it holds nothing.
at::Tensor partial_gradient(int which, int rank) {
  const layout::TensorSpec spec = split_spec(which, rank % 3);
  const at::Tensor held =
      share_of(spec.split, at::arange(spec.whole_elements()).view(spec.whole_shape())).flatten();
  return whole_values(spec, 1 + rank) *
         at::zeros({spec.whole_elements()}).index_fill_(0, held, 1).view(spec.whole_shape());
}

// Muon's first update, for a unit rate.
at::Tensor plain_muon(int which, const at::Tensor& gradient) {
  const at::Tensor blocks = which == 1 ? gradient.t().reshape({2, 13, 5})
                                       : gradient.view({-1, gradient.size(-2), gradient.size(-1)});
  const float scale = std::sqrt(static_cast<float>(blocks.size(1)) / static_cast<float>(blocks.size(2)));
  ops::Tensors updates;
  for (const at::Tensor& block : blocks.unbind()) {
    updates.push_back(optim::newton_schulz(block, config::NewtonSchulz::Gram, scale));
  }
  return which == 1 ? at::cat(updates).t() : at::cat(updates).view_as(gradient);
}

TEST(TensorParallel, CompletesCopiesCountsThemOnceAndGivesMuonWholeMatrices) {
  for (const auto& [stage, ranks] : {std::pair(0, 6), std::pair(1, 3), std::pair(3, 6)}) {
    testing::run_ranks(ranks, [stage = stage](const World& world) {
      std::deque<ops::Parameter> parameters;
      nn::UnitSpec unit{"all"};
      for (int which = 0; which < 3; ++which) {
        unit.parameters.push_back(&parameters.emplace_back(split_spec(which, world->rank() % 3)));
      }
      const optim::Optimizer muon(
          {.kind = config::OptimizerKind::Muon, .momentum = 0.9, .per_head_muon = true});
      const Policy policy = Policy::from({.zero_stage = stage, .dtype = DType::Fp32},
                                         parallel::mesh_for({.tensor_parallel = 3}, world->size()));
      ShardedModel model({&unit, 1}, policy, muon, {policy.mesh, world});
      model.load([](const layout::TensorSpec& spec, layout::Range range) {
        return share_of(spec.split, whole_values(spec, 0)).flatten().slice(0, range.begin, range.end);
      });
      ZeroOptimizer zero_optimizer(model, muon);
      ParamCoordinator coordinator(model, true);
      coordinator.pre_forward(0);
      at::Tensor loss = at::zeros({});
      for (int which = 0; which < 3; ++which) {
        const ops::Parameter& parameter = parameters[which];
        loss = loss +
               (parameter.value() * share_of(parameter.spec().split, partial_gradient(which, world->rank())))
                   .sum();
      }
      coordinator.set_last_micro_batch(true);
      coordinator.backward(coordinator.post_forward(0), {loss}, {at::ones({})});
      const GradientStats gradient_stats = zero_optimizer.gradient_stats(1, 0);
      zero_optimizer.step(gradient_stats, {.muon_lr = 1});

      coordinator.pre_forward(0);
      double squares = 0;
      for (int which = 0; which < 3; ++which) {
        const layout::TensorSpec& spec = parameters[which].spec();
        at::Tensor gradient = at::zeros(spec.whole_shape());
        for (int rank = 0; rank < world->size(); ++rank) gradient += partial_gradient(which, rank);
        squares += gradient.square().sum().item<double>();
        const at::Tensor expected = whole_values(spec, 0) - plain_muon(which, gradient);
        EXPECT_LT(relative_error(parameters[which].value().detach(), share_of(spec.split, expected)), 1e-4)
            << which;
        const GatherRequest request{&model.param_shards()[which], kWeight, {3, spec.whole_elements() - 2}, 1};
        const at::Tensor collected = gather_full(model, {&request, 1})[0];
        if (collected.defined()) {
          EXPECT_LT(relative_error(collected, expected.flatten().slice(0, 3, -2)), 1e-4) << which;
        }
      }
      EXPECT_NEAR(gradient_stats.norm / std::sqrt(squares), 1, 1e-6);
    });
  }
}

// A mixture of four experts after a dense layer. Experts 0 to 2 are one stacked tensor, which two
// expert-parallel ranks divide unevenly. Expert 3 is a tensor of its own, of which the first rank holds
// nothing.
enum MixtureName { Dense, Stacked, Lone, MixtureCount };

layout::TensorSpec mixture_spec(int name) {
  return {.name = concat(name),
          .shape = name == Stacked ? std::vector<int64_t>{3, 9, 7}
                                   : std::vector<int64_t>{name == Dense ? 7 : 9, name == Dense ? kWidth : 7}};
}

layout::TensorSpec mixture_spec(int name, const parallel::ProcessGroups& groups) {
  layout::TensorSpec spec = mixture_spec(name);
  if (name == Dense) return spec;
  const int64_t extent = spec.shape[0], boundary = name == Stacked ? 2 : 0;
  layout::Split& split = spec.split;
  split = {.extent = extent, .mesh_axes = Axis::Expert | Axis::Tensor};
  split.rank = groups.index(split.mesh_axes);
  for (const layout::Range range : {layout::Range{0, boundary}, layout::Range{boundary, extent}}) {
    split.shares.insert(split.shares.end(), groups.mesh().size(Axis::Tensor), {range});
  }
  spec.shape[0] = split.own()[0].size();
  return spec;
}

// The loss is a sum over tokens and experts, so a rank computes the terms of the experts that it holds.
at::Tensor mixture_loss(int64_t row, const ops::Tensors& weights, int part = 0, int parts = 1) {
  const at::Tensor tokens = whole_values({.shape = {kTokens, kWidth}}, 20 + row).sub(0.2).chunk(parts)[part];
  const at::Tensor hidden = tokens.mm(weights[Dense].t()).sin();
  return hidden.matmul(weights[Stacked].mT()).sin().sum() + hidden.mm(weights[Lone].t()).cos().sum();
}

// Two clipped steps of SGD, or of Muon without momentum.
Result train_mixture_plainly(bool muon) {
  Result result;
  for (int name = 0; name < MixtureCount; ++name) {
    result.weights.push_back(whole_values(mixture_spec(name), name).requires_grad_());
  }
  for (int step = 0; step < 2; ++step) {
    for (int64_t row = 0; row < kRows; ++row) mixture_loss(row, result.weights).backward();
    double squares = 0;
    for (const at::Tensor& weight : result.weights) squares += weight.grad().square().sum().item<double>();
    result.norms.push_back(std::sqrt(squares));
    for (at::Tensor& weight : result.weights) {
      const at::Tensor clipped = weight.grad() / std::max(1.0, result.norms.back());
      const at::Tensor blocks = clipped.view({-1, clipped.size(-2), clipped.size(-1)});
      const float scale =
          std::sqrt(std::max(1.0F, static_cast<float>(blocks.size(1)) / static_cast<float>(blocks.size(2))));
      for (const at::Tensor& block : muon ? blocks.unbind() : ops::Tensors()) {
        block.copy_(optim::newton_schulz(block, config::NewtonSchulz::Gram, scale));
      }
      weight = (weight - kRate * clipped).detach().requires_grad_();
    }
  }
  return result;
}

void expect_plain_mixture(const config::TrainSettings& settings, const parallel::ProcessGroups& groups,
                          const Result& expected) {
  const DeviceMesh& mesh = groups.mesh();
  std::deque<ops::Parameter> parameters;
  nn::UnitSpec unit{"all"};
  for (int name = 0; name < MixtureCount; ++name) {
    unit.parameters.push_back(&parameters.emplace_back(mixture_spec(name, groups)));
  }
  const optim::Optimizer optimizer(settings.optimizer);
  ShardedModel model({&unit, 1}, Policy::from(settings, mesh), optimizer, groups);
  EXPECT_EQ(model.units()[0].size(), 2) << "the experts have a buffer of their own";
  model.load([](const layout::TensorSpec& spec, layout::Range range) {
    return share_of(spec.split, whole_values(spec, std::stoi(spec.name)))
        .flatten()
        .slice(0, range.begin, range.end);
  });
  ZeroOptimizer zero_optimizer(model, optimizer);
  ParamCoordinator coordinator(model, true);
  ops::Tensors weights;
  for (const ops::Parameter& parameter : parameters) weights.push_back(parameter.value());

  // The ranks along Expert all see each other's rows, as they would after dispatching tokens.
  const layout::AxisSet row_axes = layout::kDataAxes - Axis::Expert,
                        token_axes = Axis::Sequence | Axis::Tensor;
  for (const double norm : expected.norms) {
    for (int64_t row = groups.index(row_axes); row < kRows; row += mesh.size(row_axes)) {
      coordinator.pre_forward(0);
      const at::Tensor loss = mixture_loss(row, weights, groups.index(token_axes), mesh.size(token_axes));
      coordinator.set_last_micro_batch(row + mesh.size(row_axes) >= kRows);
      coordinator.backward(coordinator.post_forward(0), {loss}, {at::ones({})});
    }
    const GradientStats stats = zero_optimizer.gradient_stats(1, 1);
    EXPECT_NEAR(stats.norm / norm, 1, 1e-5);
    zero_optimizer.step(stats, {.lr = kRate, .muon_lr = kRate});
  }
  for (const ParamShard& shard : model.param_shards()) {
    const at::Tensor& plain = expected.weights[std::stoi(shard.spec().name)];
    EXPECT_LT(relative_error(gather_full_tensor(model, shard, kWeight), plain), 1e-5) << shard.spec().name;
  }
}

class ExpertMesh : public ::testing::TestWithParam<DeviceMesh> {};

TEST_P(ExpertMesh, ExpertsShardedAlongOtherAxesMatchOnePlainProcess) {
  const Result with_sgd = train_mixture_plainly(false), with_muon = train_mixture_plainly(true);
  const testing::ScratchFolder folder;
  const config::Placement disk{Tier::Disk, folder.path()};
  testing::run_ranks(GetParam().size(), [&](const World& world) {
    const parallel::ProcessGroups groups(GetParam(), world);
    config::TrainSettings settings{.dtype = DType::Fp32};
    for (const int stage : {0, 1, 2, 3}) {
      SCOPED_TRACE(concat("stage ", stage));
      settings.zero_stage = stage;
      settings.optimizer = {.kind = config::OptimizerKind::Muon, .momentum = 0};
      expect_plain_mixture(settings, groups, with_muon);
      settings.optimizer = {.kind = config::OptimizerKind::Sgd};
      expect_plain_mixture(settings, groups, with_sgd);
    }
    settings.offload = {.optimizer = disk, .weights = disk, .disk = {.parts_in_flight = 1}};
    expect_plain_mixture(settings, groups, with_sgd);
  });
}

INSTANTIATE_TEST_SUITE_P(
    Meshes, ExpertMesh,
    ::testing::Values(DeviceMesh{{Axis::Expert, 2}}, DeviceMesh{{Axis::Shard, 3}, {Axis::Expert, 2}},
                      DeviceMesh{{Axis::Expert, 2}, {Axis::Tensor, 2}},
                      DeviceMesh{{Axis::Replicate, 2}, {Axis::Expert, 2}, {Axis::Sequence, 2}}));

TEST(ProcessGroups, AxesThatSelectTheSameRanksShareOneCommunicator) {
  testing::run_ranks(6, [](const World& world) {
    const parallel::ProcessGroups groups(config::TrainSettings{.tensor_parallel = 2}, world);
    EXPECT_EQ(groups.along(Axis::Shard | Axis::Tensor), world);
    EXPECT_EQ(groups.along(Axis::Shard), parallel::ProcessGroups(groups).along(layout::kDataAxes));
    EXPECT_EQ(groups.along(Axis::Shard)->rank(), world->rank() / 2);
    EXPECT_EQ(groups.along(Axis::Tensor)->rank(), world->rank() % 2);
    EXPECT_EQ(groups.along(Axis::Expert)->size(), 1);
  });
}

TEST(StageThree, ReadingAReleasedWeightIsAnErrorThatNamesItsUnit) {
  testing::run_ranks(2, [](const World& world) {
    Sharded sharded(3, world);
    sharded.step(8);
    EXPECT_THAT([&] { sharded.parameters[Twice].value().sum(); },
                ::testing::ThrowsMessage<c10::Error>(::testing::HasSubstr("weights of twice")));
  });
}

}  // namespace
}  // namespace shoal::zero
