// The quantized cases of the functions in packed_matrix.h, which are their only callers.
//
// A panel has one block for each group of inputs. A block holds the codes, then each output's scale, then
// each output's zero point. The codes are 32-bit words that alternate between the outputs, so each vector
// lane holds one output. A word holds 4 int8 inputs, or 8 int4 inputs with the first 4 in the low nibbles.
#pragma once

#include "shoal/backend/kernels/cpu/packed_matrix.h"

namespace shoal::kernels::quantized {

// The offset that makes int8 codes unsigned on x86, whose instructions multiply unsigned bytes by signed
// ones.
#ifdef __x86_64__
inline constexpr int kInt8Excess = 128;
#else
inline constexpr int kInt8Excess = 0;
#endif

// Stores `rows` as the outputs from `first` on, which must lie within one panel.
void pack_panel(const Matrix& rows, int64_t first, const PackedMatrix& matrix);

void unpack_row(const PackedMatrix& matrix, int64_t output, float* to);

// Quantizes one token's activations. Each group becomes its int8 codes, its fp32 scale and the sum of its
// codes. For int4 weights that sum is fp32, and for int8 weights it is an int32 multiplied by -kInt8Excess.
// With int8 weights the scale also keeps the sum of each adjacent pair of codes within 128, which lets x86
// add pairs in 16 bits and saves a quarter of the instructions.
constexpr int64_t rounded_group_floats(int64_t group) { return group / 4 + 2; }
void round_row(const float* x, int64_t inputs, QuantConfig quant_config, float* rounded);

void multiply_panels(const TokenRows& rounded, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                     Array upcoming);

}  // namespace shoal::kernels::quantized
