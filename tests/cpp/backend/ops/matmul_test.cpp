#include "shoal/backend/ops/matmul.h"

#include <ATen/Parallel.h>

#include <array>

#include "shoal/backend/accelerator/pair_multiplier.h"
#include "shoal/backend/kernels/cpu/packed_matrix.h"
#include "shoal/backend/ops/raw.h"
#include "support/kernels.h"

namespace shoal::ops {
namespace {

using testing::relative_error;
using Matmul = testing::EveryKernel;

at::Tensor exact(const at::Tensor& a, const at::Tensor& b) { return a.to(at::kDouble).mm(b.to(at::kDouble)); }

TEST_P(Matmul, MatchesFp64InEveryFormAndAcrossEveryBlockEdge) {
  for (const auto [rows, depth, columns] : {std::array<int64_t, 3>{1, 1, 1},
                                            {1, 70, 33},
                                            {13, 1, 5},
                                            {7, 9, 1},
                                            {37, 653, 211},
                                            {775, 11, 19},
                                            {5, 6, 1601},
                                            {33, 64, 130},
                                            {70, 1571, 450}}) {
    for (const int form : {0, 1, 2, 3}) {
      const at::Tensor a = form % 2 == 0 ? random({rows, depth}) : random({depth, rows}).t();
      const at::Tensor b = form / 2 == 0 ? random({depth, columns}) : random({columns, depth}).t();
      SCOPED_TRACE(concat(rows, " x ", depth, " x ", columns, ", form ", form));
      EXPECT_LT(relative_error(ops::matmul(a, b), exact(a, b)), tolerance());

      for (const at::Tensor& start : {random({rows, columns}), at::randn({rows, columns})}) {
        const at::Tensor sum = start.clone();
        matmul_into(sum, a, b, {.accumulate = true, .scale = -0.5});
        EXPECT_LT(relative_error(sum, start - 0.5 * exact(a, b)),
                  sum.scalar_type() == at::kFloat ? 5e-6 : tolerance());
      }
    }
  }
}

TEST_P(Matmul, GivesARowTheSameBitsInAnyBatchAndOnAnyThreads) {
  const at::Tensor a = random({203, 700});
  const at::Tensor b = random({150, 700}).t();
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  const at::Tensor whole = ops::matmul(a, b);
  at::set_num_threads(1);
  EXPECT_TRUE(ops::matmul(a, b).equal(whole));
  EXPECT_TRUE(ops::matmul(a.narrow(0, 100, 1), b).equal(whole.narrow(0, 100, 1)));
  at::set_num_threads(threads);
}

TEST_P(Matmul, RoundsAWideOperandOnlyIfAllowed) {
  // The odd offset leaves b's pairs unaligned.
  const at::Tensor b = random({1 + 34 * 96}).narrow(0, 1, 34 * 96).view({34, 96}).t();
  for (const at::Tensor& a : {at::randn({41, 96}), at::randn({96, 41}).t()}) {
    EXPECT_LT(relative_error(ops::matmul(a, b), exact(a, b)), 5e-6);
    const bool rounds = dtype() == DType::Bf16 && accelerator::multiplies_bf16();
    EXPECT_LT(
        relative_error(ops::matmul(a, b, {.may_round = true}), exact(rounds ? a.to(scalar_type()) : a, b)),
        5e-6);
  }
}

// What the interface promises, so that the packing is tested on CPUs without bf16 instructions too.
struct PlainMultiplier : kernels::PairMultiplier {
  void multiply(const void* a, int64_t a_stride, const void* b, int64_t pairs, float* out) const override {
    const auto* left = static_cast<const at::BFloat16*>(a);
    const auto* right = static_cast<const at::BFloat16*>(b);
    EXPECT_EQ(pairs % kPairsAtOnce, 0);
    for (int64_t i = 0; i < kRows * kColumns; ++i) {
      out[i] = 0;
      for (int64_t k = 0; k < 2 * pairs; ++k) {
        out[i] += static_cast<float>(left[i / kColumns * 2 * a_stride + k]) *
                  static_cast<float>(right[2 * (k / 2 * kColumns + i % kColumns) + k % 2]);
      }
    }
  }

  void release() const override {}
};

void check_products_in_bf16(const kernels::PairMultiplier* multiplier, const auto& random) {
  const bool paired = kernels::has_paired_kernels() ||
                      (multiplier != nullptr && kernels::panel_width() == kernels::PairMultiplier::kColumns);
  for (const auto [rows, depth, columns] :
       {std::array<int64_t, 3>{1, 1, 1}, {32, 64, 64}, {37, 1411, 67}, {71, 33, 450}}) {
    for (const int form : {0, 1, 2, 3}) {
      const at::Tensor a = form % 2 == 0 ? random({rows, depth}) : random({depth, rows}).t();
      const at::Tensor b = form / 2 == 0 ? random({depth, columns}) : random({columns, depth}).t();
      const at::Tensor out = at::ones({rows, columns});
      kernels::gemm(matrix_of(a), matrix_of(b), matrix_of(out),
                    {.accumulate = true, .scale = 2, .in_bf16 = true, .pairs = multiplier});
      const at::Tensor product = paired ? exact(a.to(at::kBFloat16), b.to(at::kBFloat16)) : exact(a, b);
      EXPECT_LT(relative_error(out, 1 + 2 * product), 5e-6) << depth << " deep, in form " << form;
    }
  }
}

TEST_P(Matmul, PacksPairsOfBf16FromEveryFormForEveryKernel) {
  const PlainMultiplier plain;
  for (const auto* multiplier :
       std::array<const kernels::PairMultiplier*, 3>{&plain, accelerator::one_dnn_multiplier(), nullptr}) {
    check_products_in_bf16(multiplier, [&](at::IntArrayRef shape) { return random(shape); });
  }
}

TEST_P(Matmul, FillsBothHalvesOfASymmetricResult) {
  const at::Tensor x = random({203, 31});
  const at::Tensor start = at::eye(203) + 1;
  const at::Tensor sum = start.clone();
  matmul_into(sum, x, x.t(), {.accumulate = true, .scale = 2, .symmetric = true});
  EXPECT_LT(relative_error(sum, start + 2 * exact(x, x.t())), 5e-6);
}

TEST_P(Matmul, SumsNothingToZero) {
  EXPECT_TRUE(ops::matmul(random({3, 0}), random({0, 5})).equal(at::zeros({3, 5}, scalar_type())));
}

TEST_P(Matmul, WidensEvery16BitValueAsATenDoes) {
  if (dtype() == DType::Fp32) GTEST_SKIP();
  const at::Tensor all = at::arange(-32768, 32768, at::kInt).to(at::kShort).view(scalar_type()).unsqueeze(0);
  const at::Tensor widened = ops::matmul(at::ones({1, 1}), all);
  EXPECT_TRUE(widened.allclose(all.to(at::kFloat), 0, 0, /*equal_nan=*/true));
}

INSTANTIATE_TEST_SUITE_P(, Matmul, Matmul::cases(), Matmul::case_name);

}  // namespace
}  // namespace shoal::ops
