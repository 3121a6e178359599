#include "shoal/backend/ops/matmul.h"

#include <ATen/core/grad_mode.h>

#include "shoal/backend/accelerator/pair_multiplier.h"
#include "shoal/backend/kernels/cpu/packed_gemm.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {

namespace {

// Uses the device's BLAS library if it supports these dtypes. Both operands are cast to the narrower one.
bool try_library_product(at::Tensor out, const at::Tensor& a, const at::Tensor& b, const Product& product) {
  const accelerator::DeviceCapabilities* capabilities = accelerator::capabilities_for(out);
  if (capabilities == nullptr) return false;
  const at::ScalarType type = b.scalar_type() == at::kFloat ? a.scalar_type() : b.scalar_type();
  if (out.scalar_type() == type) {
    out.addmm_(a.to(type), b.to(type), product.accumulate ? 1 : 0, product.scale);
  } else if (out.scalar_type() != at::kFloat || a.numel() == 0 ||
             (product.accumulate && !capabilities->mm_fp32_output)) {
    return false;
  } else if (!capabilities->mm_fp32_output) {
    // This rounds the result to 16 bits, which is cheaper than copying the weight to fp32 for every token.
    out.copy_(at::mm(a.to(type), b.to(type))).mul_(product.scale);
  } else if (product.accumulate) {
    out.add_(at::mm(a.to(type), b.to(type), at::kFloat), product.scale);
  } else {
    at::mm_out(out, a.to(type), b.to(type), at::kFloat);
    if (product.scale != 1) out.mul_(product.scale);
  }
  return true;
}

kernels::Product kernel_product(const at::Tensor& a, DType of_b, const Product& product) {
  const int narrow = (a.scalar_type() == at::kBFloat16 ? 1 : 0) + (of_b == DType::Bf16 ? 1 : 0);
  return {product.accumulate, product.scale, product.symmetric, narrow >= (product.may_round ? 1 : 2),
          accelerator::pair_multiplier()};
}

void check_product(const at::Tensor& out, const at::Tensor& a, at::IntArrayRef b) {
  ensure(a.size(1) == b[0] && out.size(0) == a.size(0) && out.size(1) == b[1] && out.is_contiguous(),
         "cannot multiply ", a.sizes(), " by ", b, " into ", out.sizes());
}

}  // namespace

void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const Product& product) {
  check_product(out, a, b.sizes());
  if (accelerator::has_cpu_kernels(out)) {
    kernels::gemm(matrix_of(a), matrix_of(b), matrix_of(out),
                  kernel_product(a, accelerator::dtype_of(b), product));
    return;
  }
  const at::NoGradGuard no_graph;
  if (try_library_product(out, a, b, product)) return;
  out.copy_(at::addmm(out.to(at::kFloat), a.to(at::kFloat), b.to(at::kFloat), product.accumulate ? 1 : 0,
                      product.scale));
}

void matmul_into(const at::Tensor& out, const at::Tensor& a, const kernels::PackedView& b,
                 const Product& product) {
  check_product(out, a, {b.rows, b.columns});
  kernels::gemm(matrix_of(a), b, matrix_of(out), kernel_product(a, b.matrix->values.dtype, product));
}

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, const Product& product) {
  at::Tensor out = at::empty({a.size(0), b.size(1)}, a.options());
  matmul_into(out, a, b, product);
  return out;
}

}  // namespace shoal::ops
