#pragma once

#include <array>
#include <memory>

#include "shoal/io/hub/stored_tensor.h"

// Every quantized format is one formula, (code - zero) * scale, and differs only in where it keeps those.
namespace shoal::hub {

// The value of each code. Its size is two to the power of the codes' bits.
using CodeBook = std::shared_ptr<const std::vector<float>>;

CodeBook code_book(int bits, const std::function<float(int64_t code)>& value_of);

// Unsigned integers less `bias`.
CodeBook integer_codes(int bits, int64_t bias = 0);

// The 4-bit floating-point format E2M1.
CodeBook fp4_codes();

// A stored tensor, seen as a matrix of numbers or a stack of those. Each line of the matrix is a stream of
// codes that fills the tensor's elements, or words, from their lowest bits. The last word may have padding.
struct Grid {
  // One number in each element. An unsigned byte is a power of two, as scales of type E8M0 are.
  static Grid of_numbers(TensorSource stored, bool transposed = false);

  TensorSource stored;
  CodeBook values;           // Null for fp32.
  bool transposed = false;   // A line is a column of the matrix, and not a row.
  bool packed_down = false;  // A line is a column of the stored tensor, and not a row.
  // Where each of eight consecutive codes lies among them. It must stay within its word.
  std::array<uint8_t, 8> slots = {0, 1, 2, 3, 4, 5, 6, 7};
};

// Do not nest braces for a Grid in its initializer: if a later member throws, GCC 12 destroys that Grid
// twice.
struct QuantizedMatrix {
  std::vector<int64_t> shape;  // [rows, columns], or with leading axes for a stack.
  Grid codes;

  // A block of that many rows and columns shares a scale and a zero point. Blocks at the edges may be
  // smaller.
  std::array<int64_t, 2> block;
  Grid scales;
  std::optional<Grid> zeros;

  // If present, it gives each column's block in int32, and a block's columns need not be adjacent.
  std::optional<TensorSource> block_of_column;

  float scale_divisor = 1;
  float offset = 0;  // It is added last.
};

// A block's extent along an axis that it covers whole.
inline constexpr int64_t kWholeAxis = int64_t{1} << 48;

// Checks every stored tensor's shape, and returns the matrix in fp32 under this name. A read decodes only the
// elements that it asks for, apart from with_read_ahead's.
TensorSource dequantized(const std::string& name, QuantizedMatrix matrix);

// Throws an InputError that names the tensor and its file.
[[noreturn]] void reject_quantized(const TensorSource& stored, std::string_view why);

template <typename Value>
std::vector<Value> read_elements(const TensorSource& stored, int64_t first, int64_t count) {
  stored.tensor.check_range(first, count * sizeof(Value));
  std::vector<Value> values(count);
  stored.read(first, std::as_writable_bytes(std::span(values)));
  return values;
}

// All values of a small tensor in a floating-point dtype, which must have that many.
std::vector<float> read_floats(const TensorSource& stored, int64_t count);

}  // namespace shoal::hub
