#include "shoal/optim/newton_schulz.h"

#include <cmath>

#include "shoal/ops/matmul.h"
#include "shoal/optim/elementwise.h"

namespace shoal::optim {
namespace {

// Every square matrix here is a polynomial in one symmetric matrix, so their products are symmetric too.
at::Tensor symmetric_product(const at::Tensor& a, const at::Tensor& b, float scale = 1) {
  return ops::matmul(a, b, {.scale = scale, .symmetric = true});
}

// 3.4445 I - 4.7750 G + 2.0315 G G: one round multiplies x by this, where G is the Gram matrix of x.
at::Tensor round_factor(const at::Tensor& gram) {
  at::Tensor factor = gram * -4.7750;
  factor.diagonal().add_(3.4445);
  ops::matmul_into(factor, gram, gram, {.accumulate = true, .scale = 2.0315F, .symmetric = true});
  return factor;
}

// Runs the rounds on the small Gram matrix alone, and touches x only before and after. The two scales, of x
// and of the result, ride on those products.
at::Tensor run_rounds(const at::Tensor& x, int rounds, float scale_before, float scale_after) {
  const bool tall = x.size(0) > x.size(1);
  at::Tensor gram = symmetric_product(tall ? x.t() : x, tall ? x : x.t(), scale_before * scale_before);
  at::Tensor factor = round_factor(gram);
  at::Tensor product = factor;
  for (int round = 1; round < rounds; ++round) {
    gram = symmetric_product(symmetric_product(factor, gram), factor);
    factor = round_factor(gram);
    product = symmetric_product(factor, product);
  }
  return ops::matmul(tall ? x : product, tall ? product : x, {.scale = scale_before * scale_after});
}

}  // namespace

at::Tensor newton_schulz(const at::Tensor& matrix, config::NewtonSchulz method, float scale) {
  const auto to_unit_norm = static_cast<float>(1 / (std::sqrt(sum_of_squares(matrix.reshape(-1))) + 1e-7));
  if (method == config::NewtonSchulz::Gram && matrix.size(0) != matrix.size(1)) {
    // Rounding errors grow with each round on one Gram matrix, so it is formed again half-way.
    return run_rounds(run_rounds(matrix, 2, to_unit_norm, 1), 3, 1, scale);
  }
  at::Tensor x = matrix;
  for (int round = 1; round <= 5; ++round) {
    x = run_rounds(x, 1, round == 1 ? to_unit_norm : 1, round == 5 ? scale : 1);
  }
  return x;
}

}  // namespace shoal::optim
