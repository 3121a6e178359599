#include "shoal/training/optim/newton_schulz.h"

#include "shoal/backend/ops/matmul.h"
#include "shoal/training/optim/elementwise.h"

namespace shoal::optim {
namespace {

// Every square matrix here is a polynomial in one symmetric matrix, so their products are symmetric too.
at::Tensor symmetric_product(const at::Tensor& a, const at::Tensor& b) {
  return ops::matmul(a, b, {.symmetric = true});
}

// 3.4445 I - 4.7750 G + 2.0315 G G: one round multiplies x by this, where G is the Gram matrix of x.
at::Tensor round_factor(const at::Tensor& gram) {
  at::Tensor factor = gram * -4.7750;
  factor.diagonal().add_(3.4445);
  ops::matmul_into(factor, gram, gram, {.accumulate = true, .scale = 2.0315F, .symmetric = true});
  return factor;
}

// Iterates on the small Gram matrix, so that x itself is multiplied only at the start and at the end. The
// scales of x and of the result are applied through the small matrices too.
at::Tensor run_rounds(const at::Tensor& x, int rounds, const at::Tensor& scale_before, float scale_after) {
  const bool tall = x.size(0) > x.size(1);
  at::Tensor gram = symmetric_product(tall ? x.t() : x, tall ? x : x.t());
  if (scale_before.defined()) gram.mul_(scale_before.square());
  at::Tensor factor = round_factor(gram);
  at::Tensor product = factor;
  for (int round = 1; round < rounds; ++round) {
    gram = symmetric_product(symmetric_product(factor, gram), factor);
    factor = round_factor(gram);
    product = symmetric_product(factor, product);
  }
  if (scale_before.defined()) product.mul_(scale_before);
  return ops::matmul(tall ? x : product, tall ? product : x, {.scale = scale_after});
}

}  // namespace

at::Tensor newton_schulz(const at::Tensor& matrix, config::NewtonSchulz method, float scale) {
  // The norm stays on the device, because reading it would synchronize.
  const at::Tensor squares = at::zeros({}, matrix.options().dtype(at::kDouble));
  add_squares(matrix.reshape(-1), squares);
  const at::Tensor to_unit_norm = (squares.sqrt() + 1e-7).reciprocal().to(at::kFloat);
  if (method == config::NewtonSchulz::Gram && matrix.size(0) != matrix.size(1)) {
    // Rounding errors grow with each round on one Gram matrix, so it is formed again half-way.
    return run_rounds(run_rounds(matrix, 2, to_unit_norm, 1), 3, {}, scale);
  }
  at::Tensor x = matrix;
  for (int round = 1; round <= 5; ++round) {
    x = run_rounds(x, 1, round == 1 ? to_unit_norm : at::Tensor(), round == 5 ? scale : 1);
  }
  return x;
}

}  // namespace shoal::optim
