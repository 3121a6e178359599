// Products with packed weights, shared out among the threads. Activations are fp32 with contiguous rows, and
// a token's result depends on neither the other tokens nor the thread count.
#pragma once

#include <span>

#include "shoal/backend/kernels/common/activation.h"
#include "shoal/backend/kernels/cpu/packed_matrix.h"

namespace shoal::kernels {

// out = x times the weight's transpose, plus the bias unless it is null.
void linear(const Matrix& x, const PackedMatrix& weight, const float* bias, const Matrix& out);

// out = activation(gate x) * (up x). The weight's outputs are the gate's, then the up matrix's.
void gated_linear(const Matrix& x, const PackedMatrix& gate_up, Activation activation, const Matrix& out);

struct Expert {
  PackedMatrix gate_up, down;
};

// Both are [tokens, per_token].
struct Routes {
  const int64_t* experts;
  const float* weights;
  int64_t per_token;
};

// Each token's weighted sum of its experts' outputs, added in the routes' order. The experts have one shape
// and one format.
void mix_experts(const Matrix& x, std::span<const Expert> experts, const Routes& routes, const Matrix& out);

}  // namespace shoal::kernels
