#include "shoal/ops/matmul.h"

#include <ATen/Parallel.h>

#include <array>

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
                                            {5, 6, 1601}}) {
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
