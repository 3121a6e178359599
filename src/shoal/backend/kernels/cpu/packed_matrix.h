// The CPU's weight layout for generation. Only this file, quantized_panels.h and compressed_panels-inl.h know
// how a panel is stored.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "shoal/backend/kernels/common/array.h"
#include "shoal/backend/kernels/common/quantization.h"

namespace shoal::kernels {

class Scratch;

// Compressed weights are stored in groups of this many inputs.
inline constexpr int64_t kCompressedGroup = 4;

// The weights of a compressed matrix that are too small for its codes.
struct Outliers {
  struct Entry {
    uint32_t group;
    uint16_t offset;  // Among the group's values.
    uint16_t bits;
  };

  std::vector<Entry> entries;  // Each panel's are in order, and end with one whose group does not exist.
  std::vector<int64_t> first_of_panel;
};

// A matrix [outputs, inputs], stored as panels of [inputs, panel_width] in the order that products read it.
// The last panel is padded with zeros.
struct PackedMatrix {
  Array values;
  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t panel_width = 0;                  // What panel_width() was when it was packed.
  std::optional<QuantConfig> quant_config;  // If this is set, `values.dtype` is ignored.
  const Outliers* outliers = nullptr;       // Set if the matrix is compressed. Its values are then bf16.

  // Set if each output's values are stored two consecutive inputs at a time, and products round their tokens
  // to bf16 too. It needs has_paired_kernels(), bf16 values and an even number of inputs.
  bool is_paired = false;

  // The offset of an input within a panel. For quantized weights it is rounded up to a whole group.
  int64_t bytes_before(int64_t input) const {
    if (outliers != nullptr) return compressed_bytes_before(input);
    return panel_width * (quant_config ? quant_config->groups(input) * quant_config->bytes()
                                       : input * bytes_of(values.dtype));
  }

  int64_t panels() const { return (outputs + panel_width - 1) / panel_width; }
  int64_t panel_bytes() const { return bytes_before(inputs); }
  int64_t compressed_bytes_before(int64_t input) const { return panel_width * (2 + input * 3 / 2); }

  // The address of the given input in the panel that holds the given output.
  Array panel(int64_t output, int64_t input = 0) const {
    return {static_cast<std::byte*>(values.data) + output / panel_width * panel_bytes() + bytes_before(input),
            values.dtype};
  }

  // A view of `count` outputs. `first` must be the first of a panel, and the matrix must not be compressed.
  PackedMatrix part(int64_t first, int64_t count) const;
};

// The number of outputs in a panel, which depends on the instruction set in use.
int64_t panel_width();

// Converts `rows` to the matrix's format and stores them as the outputs from `first` on. Other outputs are
// left untouched.
void pack_rows(const Matrix& rows, int64_t first, const PackedMatrix& matrix);

// Weights that came from bf16 fit in 12 bits each, whatever dtype holds them. Products then read a quarter
// less memory, and give the same bits. Returns the size that this would take, if the matrix's shape and
// format and the instruction set allow it.
std::optional<int64_t> compressed_bytes(const PackedMatrix& matrix);

// Writes those bytes. Returns nothing if the values do not allow it.
std::optional<Outliers> compress(const PackedMatrix& matrix, std::byte* to);

// Copies the outputs that `ids` name to fp32 [ids, inputs].
void unpack_rows(const PackedMatrix& matrix, std::span<const int64_t> ids, const Matrix& out);

// The activations of `count` tokens, from prepare_tokens. They are the first rows of `values`, or the rows
// that `picks` lists if it is not null.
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

// Converts activations to the form that multiply_panels takes. For quantized weights that is an int8 copy in
// `scratch`, with the same groups as the weights, and for paired ones a bf16 copy. Otherwise it is x itself,
// which must then be fp32.
TokenRows prepare_tokens(const Matrix& x, const PackedMatrix& matrix, Scratch& scratch);

// Multiplies x by the outputs from `first` on, on the calling thread. `sums` is fp32 and covers whole panels.
// An element's bits depend only on its own token and output. `upcoming` is the panel that the thread will
// read next, if that is known, and is prefetched.
void multiply_panels(const TokenRows& x, const PackedMatrix& matrix, int64_t first, const Matrix& sums,
                     Array upcoming = {});

}  // namespace shoal::kernels
