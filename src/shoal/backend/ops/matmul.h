#pragma once

#include <ATen/core/Tensor.h>

namespace shoal::kernels {
struct PackedView;
}

namespace shoal::ops {

struct Product {
  bool accumulate = false;  // Adds to `out` instead of replacing it.
  float scale = 1;
  bool symmetric = false;  // Promises a symmetric fp32 result, which halves the work.
  bool may_round = false;  // A CPU with bf16 instructions may round an fp32 operand if the other is bf16.
};

// out = a b, accumulated in fp32, without an autograd graph. The dtypes may differ, and a and b may be
// transposed views. A GPU always rounds an fp32 operand to the dtype of a 16-bit one.
void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const Product& product = {});

// The same on the CPU, where b counts as a tensor of its matrix's dtype.
void matmul_into(const at::Tensor& out, const at::Tensor& a, const kernels::PackedView& b,
                 const Product& product = {});

// How training computes a linear layer's forward product. Backward ignores any rounding of the input.
struct ForwardOptions {
  bool as_generation = false;  // A packed weight takes generation's product, whatever its format.
  bool rounds_input = false;   // A dense bf16 weight rounds an fp32 input, as a paired PackedWeight does.
  bool needs_values = true;    // Otherwise only the graph is needed, and the product is left out.
};

// Returns the input of a bf16 weight in bf16, and any other as it is. The product for that weight's gradient
// can then use bf16 instructions even if the activations are fp32.
inline at::Tensor narrowed_for(const at::Tensor& weight, const at::Tensor& input) {
  return weight.scalar_type() == at::kBFloat16 ? input.to(at::kBFloat16) : input;
}

// Returns a new tensor in a's dtype.
at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, const Product& product = {});

}  // namespace shoal::ops
