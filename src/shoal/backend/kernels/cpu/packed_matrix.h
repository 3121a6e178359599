// The format of generation's weights. Only this file and quantized_panels.h know how a panel is stored.
#pragma once

#include <optional>
#include <span>

#include "shoal/backend/kernels/common/array.h"
#include "shoal/backend/kernels/common/quantization.h"

namespace shoal::kernels {

class Scratch;

// A matrix [outputs, inputs], stored as panels of [inputs, panel_width] in the order that products read it.
// The last panel is padded with zeros.
struct PackedMatrix {
  Array values;
  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t panel_width = 0;                  // What panel_width() was when it was packed.
  std::optional<QuantConfig> quant_config;  // If it is quantized, when the values' dtype means nothing.

  // Of the first inputs of a panel, in whole groups.
  int64_t bytes_before(int64_t input) const {
    return panel_width * (quant_config ? quant_config->groups(input) * quant_config->bytes()
                                       : input * bytes_of(values.dtype));
  }

  int64_t panel_bytes() const { return bytes_before(inputs); }

  // The panel that holds an output, from an input on.
  Array panel(int64_t output, int64_t input = 0) const {
    return {static_cast<std::byte*>(values.data) + output / panel_width * panel_bytes() + bytes_before(input),
            values.dtype};
  }
};

// The outputs that a panel holds on this CPU's instruction set.
int64_t panel_width();

// Rounds `rows` into the matrix, from output `first` on. No other output is touched.
void pack_rows(const Matrix& rows, int64_t first, const PackedMatrix& matrix);

// Copies the outputs that `ids` name to fp32 [ids, inputs].
void unpack_rows(const PackedMatrix& matrix, std::span<const int64_t> ids, const Matrix& out);

// Some tokens, as prepare_tokens gives them: `count` from the first, or those that `picks` lists.
struct TokenRows {
  const float* values;
  int64_t stride;
  int64_t count;
  const int64_t* picks = nullptr;

  const float* row(int64_t index) const {
    return values + (picks == nullptr ? index : picks[index]) * stride;
  }

  TokenRows part(int64_t first, int64_t size) const {
    if (picks == nullptr) return {row(first), stride, size};
    return {values, stride, size, picks + first};
  }
};

// fp32 tokens as products with this matrix take them: themselves, or for quantized weights a copy in the
// scratch, rounded to int8 in the same groups.
TokenRows prepare_tokens(const Matrix& x, const PackedMatrix& matrix, Scratch& scratch);

// On this thread, sums = x times the outputs from `first` on. `sums` is fp32 and covers whole panels. An
// element's bits depend on its own row and output alone. `upcoming` is the panel that the thread will read
// next, if that is known, and is fetched meanwhile.
void multiply_panels(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                     Array upcoming = {});

}  // namespace shoal::kernels
