// The mechanism on a model that is not Shoal's: plain ATen operations, whose gradients arrive in grad().
#include <gmock/gmock.h>

#include <deque>

#include "shoal/core/layout/shares.h"
#include "shoal/training/optim/newton_schulz.h"
#include "shoal/training/zero/gather_full.h"
#include "shoal/training/zero/param_coordinator.h"
#include "shoal/training/zero/zero_optimizer.h"
#include "support/kernels.h"
#include "support/ranks.h"

namespace shoal::zero {
namespace {

using testing::relative_error;
using World = std::shared_ptr<comm::Communicator>;

constexpr int64_t kWidth = 13;
constexpr int64_t kRows = 6;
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

using Around = std::function<at::Tensor(size_t unit, const at::Tensor&, const ops::Block&)>;

at::Tensor loss_of_row(int64_t row, const ops::Tensors& weights, const Around& around) {
  at::Tensor x = pattern(10 + row, {2, kWidth}).mm(weights[Input]);
  const ops::Block twice = [&](const at::Tensor& in) {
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
      loss_of_row(row, result.weights, [](size_t, const at::Tensor& x, const ops::Block& block) {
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
      : Sharded(
            Policy::from({.zero_stage = stage, .dtype = DType::Fp32}, {{layout::Axis::Shard, world->size()}}),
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
    const int ranks = model.world().size();
    for (int64_t row = model.world().rank(); row < kRows; row += ranks) {
      coordinator.pre_forward(0);
      const at::Tensor loss =
          loss_of_row(row, weights, [&](size_t unit, const at::Tensor& x, const ops::Block& block) {
            coordinator.pre_forward(unit);
            at::Tensor output = block(x);
            coordinator.post_forward(unit);
            return output;
          });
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

class EveryLayout : public ::testing::TestWithParam<std::tuple<int, int>> {
 protected:
  static void on_each_rank(const std::function<void(Sharded&)>& body) {
    testing::run_ranks(std::get<1>(GetParam()), [&](const World& world) {
      Sharded sharded(std::get<0>(GetParam()), world);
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

INSTANTIATE_TEST_SUITE_P(StagesAndRanks, EveryLayout,
                         ::testing::Combine(::testing::Range(0, 4), ::testing::Range(1, 4)));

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

at::Tensor share_of(const layout::TensorSpec& spec, const at::Tensor& whole) {
  if (!spec.split.cuts()) return whole;
  ops::Tensors parts;
  for (const layout::Range& range : spec.split.own()) {
    parts.push_back(whole.slice(spec.split.axis, range.begin, range.end));
  }
  return at::cat(parts, spec.split.axis);
}

// What a rank contributes to the gradient: nothing where it holds nothing.
at::Tensor partial_gradient(int which, int rank) {
  const layout::TensorSpec spec = split_spec(which, rank % 3);
  const at::Tensor held =
      share_of(spec, at::arange(spec.whole_elements()).view(spec.whole_shape())).flatten();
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
        return share_of(spec, whole_values(spec, 0)).flatten().slice(0, range.begin, range.end);
      });
      ZeroOptimizer zero_optimizer(model, muon);
      ParamCoordinator coordinator(model, true);
      coordinator.pre_forward(0);
      at::Tensor loss = at::zeros({});
      for (int which = 0; which < 3; ++which) {
        const ops::Parameter& parameter = parameters[which];
        loss = loss +
               (parameter.value() * share_of(parameter.spec(), partial_gradient(which, world->rank()))).sum();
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
        EXPECT_LT(relative_error(parameters[which].value().detach(), share_of(spec, expected)), 1e-4)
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
