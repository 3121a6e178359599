// The quantized cases of packed_matrix.h, which alone calls them.
//
// A panel is a run of blocks, one for each group of inputs. A block has the codes, then each output's scale,
// then each output's zero. The codes are 32-bit words, one for each output in turn, so that a vector lane is
// an output. A word has 4 inputs of int8; or 8 of int4, with the first 4 in the low halves of its bytes.
#pragma once

#include "shoal/backend/kernels/cpu/packed_matrix.h"

namespace shoal::kernels::quantized {

// What is added to each int8 code. x86 multiplies unsigned bytes by signed ones.
#ifdef __x86_64__
inline constexpr int kInt8Excess = 128;
#else
inline constexpr int kInt8Excess = 0;
#endif

// `rows` become the outputs from `first` on, which lie within one panel.
void pack_panel(const Matrix& rows, int64_t first, const PackedMatrix& matrix);

void unpack_row(const PackedMatrix& matrix, int64_t output, float* to);

// Each group of a token is rounded to int8, and followed by its fp32 scale and its codes' sum. For int4
// weights that sum is fp32. For int8 it is an int32, times -kInt8Excess, and the scale keeps each pair of
// neighbours within 128 together, which saves x86 a quarter of its instructions.
constexpr int64_t rounded_group_floats(int64_t group) { return group / 4 + 2; }
void round_row(const float* x, int64_t inputs, QuantConfig quant_config, float* rounded);

void multiply_panels(const TokenRows& rounded, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                     Array upcoming);

}  // namespace shoal::kernels::quantized
