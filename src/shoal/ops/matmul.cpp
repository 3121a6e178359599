#include "shoal/ops/matmul.h"

#include <ATen/core/grad_mode.h>

#include "shoal/kernels/cpu/gemm.h"
#include "shoal/ops/raw.h"

namespace shoal::ops {

void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const Product& product) {
  ensure(
      a.size(1) == b.size(0) && out.size(0) == a.size(0) && out.size(1) == b.size(1) && out.is_contiguous(),
      "cannot multiply ", a.sizes(), " by ", b.sizes(), " into ", out.sizes());
  if (accelerator::has_cpu_kernels(out)) {
    const auto kernel = product.symmetric ? kernels::gemm_symmetric : kernels::gemm;
    kernel(matrix_of(a), matrix_of(b), matrix_of(out), product.accumulate, product.scale);
    return;
  }
  const at::NoGradGuard no_graph;
  out.copy_(at::addmm(out.to(at::kFloat), a.to(at::kFloat), b.to(at::kFloat), product.accumulate ? 1 : 0,
                      product.scale));
}

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, const Product& product) {
  at::Tensor out = at::empty({a.size(0), b.size(1)}, a.options());
  matmul_into(out, a, b, product);
  return out;
}

}  // namespace shoal::ops
