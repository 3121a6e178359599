// Multithreaded products with packed weights, for generation. Activations are fp32 with contiguous rows. A
// token's result depends neither on the other tokens nor on the thread count.
#pragma once

#include <span>

#include "shoal/backend/kernels/common/activation.h"
#include "shoal/backend/kernels/cpu/packed_matrix.h"

namespace shoal::kernels {

// out = x times the weight's transpose, plus the bias unless it is null. Here `out` may have any dtype, and
// so may x if the weight is quantized or paired.
void linear(const Matrix& x, const PackedMatrix& weight, const float* bias, const Matrix& out);

// out = activation(gate x) * (up x). The weight's outputs are the gate's, then the up matrix's.
void gated_linear(const Matrix& x, const PackedMatrix& gate_up, Activation activation, const Matrix& out);

struct Expert {
  PackedMatrix gate_up, down;
  const float* gate_up_bias = nullptr;  // Either bias may be null.
  const float* down_bias = nullptr;
  Glu glu;
  bool interleaved = false;  // The outputs of gate_up alternate between the gate's and the up matrix's.
};

// The router's choices and their weights. Both arrays are [tokens, per_token].
struct Routes {
  const int64_t* experts;
  const float* weights;
  int64_t per_token;
};

// A mixture of gated MLPs. Each token's outputs are weighted and added in the order of its routes. All
// the experts must have the same shape and format.
void mix_experts(const Matrix& x, std::span<const Expert> experts, const Routes& routes, const Matrix& out);

}  // namespace shoal::kernels
