// That the formulas are the right ones is checked against torch.optim in
// tests/python/training/test_optimizers.py.
#include "shoal/training/optim/elementwise.h"

#include <limits>

#include "shoal/training/optim/newton_schulz.h"
#include "support/kernels.h"

namespace shoal::optim {
namespace {

using testing::relative_error;

constexpr int64_t kSize = 70001;
constexpr kernels::Average kFast{0.9F, 0.1F};
constexpr kernels::Average kSlow{0.99F, 0.01F};

std::vector<kernels::Formula> formulas() {
  return {kernels::Adam{kFast, kSlow, 0.1F, 1.5F, 1e-3F, 0.2F, 0.9F},
          kernels::Lion{kFast, kSlow, 0.1F, 0.9F},
          kernels::Adagrad{0.1F, 1e-3F, 0.2F},
          kernels::MomentumSgd{kFast, 0.1F, 0.3F, 0.2F},
          kernels::Descend{0.1F, 0.9F},
          kernels::MuonDirection{kFast},
          kernels::LambDirection{kFast, kSlow, 1e-3F, 1e-2F, 0.2F}};
}

class Elementwise : public testing::EveryKernel {
 protected:
  // Rows: the gradient, the master and two states. Returns them after the update, then the rounded weights.
  static at::Tensor apply_in_place(const kernels::Formula& formula, const at::Tensor& start,
                                   at::IntArrayRef cuts) {
    const at::Tensor all = start.clone();
    const at::Tensor rounded = at::zeros({start.size(1)}, scalar_type());
    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      const at::Tensor part = all.slice(1, cuts[i], cuts[i + 1]);
      apply_formula(formula, 0.5F,
                    {part[0], values_in(part), values_in(part), rounded.slice(0, cuts[i], cuts[i + 1])});
    }
    return at::cat({all, rounded.to(at::kFloat).unsqueeze(0)});
  }

  static Values values_in(const at::Tensor& rows) { return {rows[1], {rows[2], rows[3]}}; }
  static at::Tensor random_start() { return at::cat({at::randn({2, kSize}), at::rand({2, kSize})}); }
};

TEST_P(Elementwise, MatchesThePlainFormAndIgnoresCuts) {
  const at::Tensor start = random_start();
  for (const kernels::Formula& formula : formulas()) {
    SCOPED_TRACE(formula.index());
    accelerator::force_plain_forms(false);
    const at::Tensor tuned = apply_in_place(formula, start, {0, kSize});
    EXPECT_FALSE(tuned.narrow(0, 0, 4).equal(start));
    EXPECT_TRUE(apply_in_place(formula, start, {0, 1, 14, 1001, kSize}).equal(tuned));
    accelerator::force_plain_forms(true);
    const at::Tensor plain = apply_in_place(formula, start, {0, kSize});
    EXPECT_LT(relative_error(tuned.narrow(0, 0, 4), plain.narrow(0, 0, 4)), 1e-6);
    EXPECT_LT(relative_error(tuned[4], plain[4]), tolerance());
  }
}

TEST_P(Elementwise, LeavesItsInputsIntactWhenTheOutputsAreElsewhere) {
  const at::Tensor start = random_start();
  const at::Tensor before = start.clone();
  const at::Tensor after = start.clone().narrow(0, 0, 4).zero_();
  apply_formula(formulas().front(), 0.5F, {before[0], values_in(before), values_in(after)});
  EXPECT_TRUE(before.equal(start));
  EXPECT_TRUE(
      after.narrow(0, 1, 3).equal(apply_in_place(formulas().front(), start, {0, kSize}).narrow(0, 1, 3)));
}

TEST_P(Elementwise, RoundsTo16BitsAsATenDoes) {
  // Every sign, exponent and leading mantissa, with endings on and beside the ties of both formats.
  const at::Tensor leading = at::arange(-32768, 32768, at::kInt).unsqueeze(1) * 65536;
  const at::Tensor endings =
      at::tensor({0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF}, at::kInt);
  const at::Tensor weights = (leading + endings).flatten().view(at::kFloat);
  const at::Tensor rounded = at::empty_like(weights, scalar_type());
  apply_formula(kernels::Descend{0, 1}, 1, {at::zeros_like(weights), {weights}, {weights.clone()}, rounded});
  EXPECT_TRUE(
      rounded.to(at::kFloat).allclose(weights.to(scalar_type()).to(at::kFloat), 0, 0, /*equal_nan=*/true));
}

TEST_P(Elementwise, SumsSquaresAndNoticesOverflow) {
  const at::Tensor values = at::randn({kSize});
  const at::Tensor sum = at::ones({}, at::kDouble);
  add_squares(values, sum);
  EXPECT_NEAR((sum.item<double>() - 1) / values.to(at::kDouble).square().sum().item<double>(), 1, 1e-6);
  values[kSize - 1] = std::numeric_limits<double>::infinity();
  add_squares(values, sum);
  EXPECT_FALSE(std::isfinite(sum.item<double>()));
}

INSTANTIATE_TEST_SUITE_P(, Elementwise, Elementwise::cases(), Elementwise::case_name);

// The iteration maps each singular value through a polynomial, and leaves the singular vectors alone.
TEST(NewtonSchulz, MatchesThePolynomialOfTheSingularValues) {
  at::manual_seed(0);
  for (const auto& shape : {std::vector<int64_t>{101, 333}, {333, 101}, {107, 107}, {1, 9}, {9, 1}}) {
    const at::Tensor matrix = at::randn(shape);
    auto [left, values, right] = at::linalg_svd(matrix.to(at::kDouble), false);
    values /= values.norm();
    for (int round = 0; round < 5; ++round) {
      values = 3.4445 * values - 4.7750 * values.pow(3) + 2.0315 * values.pow(5);
    }
    for (const auto method : {config::NewtonSchulz::Gram, config::NewtonSchulz::Standard}) {
      EXPECT_LT(relative_error(newton_schulz(matrix, method), (left * values).mm(right)), 1e-4);
    }
  }
}

}  // namespace
}  // namespace shoal::optim
