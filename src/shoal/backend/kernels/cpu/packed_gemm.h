// Training's products with a packed matrix. They are gemm's own: each block of the weights is unpacked
// straight into the panels that gemm multiplies, so no dense copy of the matrix exists.
#pragma once

#include "shoal/backend/kernels/cpu/gemm.h"
#include "shoal/backend/kernels/cpu/packed_matrix.h"

namespace shoal::kernels {

// A view of part of a packed matrix, which must not be compressed. It is [outputs, inputs], or the transpose.
struct PackedView {
  const PackedMatrix* matrix;
  int64_t rows, columns;
  int64_t first_output = 0;
  int64_t first_input = 0;  // It must be even.
  bool is_transposed = false;

  int64_t outputs() const { return is_transposed ? columns : rows; }
  int64_t inputs() const { return is_transposed ? rows : columns; }

  PackedView transposed() const { return {matrix, columns, rows, first_output, first_input, !is_transposed}; }

  PackedView block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {matrix,
            height,
            width,
            first_output + (is_transposed ? column : row),
            first_input + (is_transposed ? row : column),
            is_transposed};
  }
};

// Gives the same bits as gemm with b's dequantized values in fp32.
void gemm(const Matrix& a, const PackedView& b, const Matrix& out, const Product& product = {});

// Writes b as gemm's panels, which are padded with zeros: in fp32, or with `paired` as words of two bf16
// values. The result is valid until the scratch is used again.
const float* unpack_panels(const PackedView& b, bool paired, Scratch& scratch);

}  // namespace shoal::kernels
