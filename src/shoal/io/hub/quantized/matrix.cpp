#include "shoal/io/hub/quantized/matrix.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "shoal/core/parallel.h"
#include "shoal/core/strings.h"
#include "shoal/io/hub/strided.h"

namespace shoal::hub {
namespace {

using layout::Range;

// A thread decodes about this many weights at a time, which then stay in its cache.
constexpr int64_t kTileElements = 1 << 16;
constexpr int64_t kFloatsInALine = kCacheLine / sizeof(float);

// A sign, an exponent and a mantissa as in IEEE 754. Codes above `largest`, without their sign, are NaN.
CodeBook float_codes(int exponent_bits, int mantissa_bits, int64_t largest) {
  const int64_t sign = int64_t{1} << (exponent_bits + mantissa_bits), one = int64_t{1} << mantissa_bits;
  const int bias = (1 << (exponent_bits - 1)) - 1;
  return code_book(1 + exponent_bits + mantissa_bits, [=](int64_t code) {
    if (code % sign > largest) return NAN;
    const auto exponent = static_cast<int>(code % sign / one);
    const float size = std::ldexp(static_cast<float>(code % one + (exponent > 0 ? one : 0)),
                                  std::max(exponent, 1) - bias - mantissa_bits);
    return code < sign ? size : -size;
  });
}

int bits_of(const Grid& grid) { return grid.values ? std::countr_zero(grid.values->size()) : 32; }

std::vector<int64_t> without_ones(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

// Reads rectangles of a Grid, whose stored shape it checks against that of the numbers.
class GridReader {
 public:
  GridReader(Grid grid, std::vector<int64_t> shape)
      : grid_(std::move(grid)), bits_(bits_of(grid_)), word_bits_(8 * grid_.stored.tensor.element_bytes()) {
    int64_t &outer = shape[shape.size() - 2], &inner = shape.back();
    if (grid_.transposed) std::swap(outer, inner);
    lines_ = outer;
    words_ = inner = ceil_div(inner * bits_, word_bits_);
    if (grid_.packed_down) std::swap(outer, inner);
    const std::vector<int64_t>& stored = grid_.stored.tensor.shape;
    if (without_ones(stored) != without_ones(shape)) {
      reject_quantized(grid_.stored, concat("has shape [", join(stored),
                                            "], but the quantization calls for [", join(shape), "]"));
    }
  }

  // Whether a row of the matrix has a piece in every row of the stored tensor.
  bool is_scattered() const { return grid_.transposed != grid_.packed_down; }

  // The rows of `out` are `stride` apart.
  void read(int64_t matrix, Range rows, Range columns, float* out, int64_t stride) const {
    const Range lines = grid_.transposed ? columns : rows, codes = grid_.transposed ? rows : columns;
    const Range words{codes.begin * bits_ / word_bits_, ceil_div(codes.end * bits_, word_bits_)};
    const int64_t line_stride = grid_.packed_down ? 1 : words_, word_stride = grid_.packed_down ? lines_ : 1;
    const int64_t line_bytes = words.size() * word_bits_ / 8;
    // Eight codes are loaded at once, and some of them may lie before or after the words that are needed.
    std::vector<std::byte> buffer(lines.size() * line_bytes + 2 * sizeof(uint64_t));
    std::byte* bytes = buffer.data() + sizeof(uint64_t);
    gather(grid_.stored,
           {matrix * lines_ * words_ + lines.begin * line_stride + words.begin * word_stride,
            {lines.size(), words.size()},
            {line_stride, word_stride}},
           bytes);

    // For a transposed grid, each pass fills whole cache lines of the output.
    const int64_t lines_a_pass = grid_.transposed ? kFloatsInALine : 1;
    const int64_t line_step = grid_.transposed ? 1 : stride, code_step = grid_.transposed ? stride : 1;
    for (int64_t first = 0; first < lines.size(); first += lines_a_pass) {
      const Unpacking pass{bytes + first * line_bytes, line_bytes,
                           std::min(lines_a_pass, lines.size() - first), out + first * line_step, code_step};
      if (bits_ > 8) {
        widen(pass, codes.size());
      } else {
        unpack(pass, codes, words.begin * word_bits_ / 8);
      }
    }
  }

  std::vector<float> read(int64_t matrix, Range rows, Range columns) const {
    std::vector<float> numbers(rows.size() * columns.size());
    read(matrix, rows, columns, numbers.data(), columns.size());
    return numbers;
  }

 private:
  // Code i of line n goes to out[n + i * step].
  struct Unpacking {
    const std::byte* bytes;
    int64_t line_bytes, lines;
    float* out;
    int64_t step;
  };

  // For numbers of 16 or 32 bits, each of which is a word.
  void widen(Unpacking pass, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t line = 0; line < pass.lines; ++line) {
        uint32_t word = 0;
        std::memcpy(&word, pass.bytes + line * pass.line_bytes + i * bits_ / 8, sizeof(word));
        pass.out[line + i * pass.step] =
            grid_.values ? (*grid_.values)[word & UINT16_MAX] : std::bit_cast<float>(word);
      }
    }
  }

  // Eight codes take `bits_` bytes. The pass lacks the first `skipped` bytes of each line.
  void unpack(Unpacking pass, Range codes, int64_t skipped) const {
    const float* values = grid_.values->data();
    const uint64_t mask = grid_.values->size() - 1;
    std::array<uint64_t, kFloatsInALine> loaded{};
    std::array<int64_t, 8> shifts{};
    for (size_t i = 0; i < shifts.size(); ++i) shifts[i] = grid_.slots[i] * bits_;
    for (int64_t first = codes.begin / 8 * 8; first < codes.end; first += 8) {
      const int64_t begin = std::max<int64_t>(codes.begin - first, 0),
                    end = std::min<int64_t>(codes.end - first, 8);
      const std::byte* eight = pass.bytes + (first / 8 * bits_ - skipped);
      for (int64_t line = 0; line < pass.lines; ++line) {
        std::memcpy(&loaded[line], eight + line * pass.line_bytes, sizeof(uint64_t));
      }
      // Rows of the output often fall in the same cache set, so each is finished before the next.
      for (int64_t i = begin; i < end; ++i) {
        float* out = pass.out + (first + i - codes.begin) * pass.step;
        out[0] = values[(loaded[0] >> shifts[i]) & mask];
        for (int64_t line = 1; line < pass.lines; ++line)
          out[line] = values[(loaded[line] >> shifts[i]) & mask];
      }
    }
  }

  Grid grid_;
  int64_t bits_, word_bits_;
  int64_t lines_, words_;  // In one matrix, and in one line.
};

Range blocks_of(Range range, int64_t block) { return {range.begin / block, ceil_div(range.end, block)}; }

std::vector<int64_t> shape_in_blocks(const QuantizedMatrix& matrix) {
  std::vector<int64_t> shape = matrix.shape;
  for (size_t axis = 0; axis < 2; ++axis) {
    int64_t& extent = shape[shape.size() - 2 + axis];
    extent = ceil_div(extent, matrix.block[axis]);
  }
  return shape;
}

class MatrixReader {
 public:
  explicit MatrixReader(QuantizedMatrix matrix)
      : codes_(std::move(matrix.codes), matrix.shape),
        scales_(std::move(matrix.scales), shape_in_blocks(matrix)),
        block_of_column_(std::move(matrix.block_of_column)),
        block_(matrix.block),
        scale_divisor_(matrix.scale_divisor),
        offset_(matrix.offset) {
    if (matrix.zeros) zeros_.emplace(std::move(*matrix.zeros), shape_in_blocks(matrix));
    const int64_t rows = matrix.shape[matrix.shape.size() - 2], columns = matrix.shape.back();
    shape_ = {StoredTensor{.shape = matrix.shape}.elements() / rows / columns, rows, columns};
    if (block_of_column_ && block_of_column_->tensor.shape != std::vector{columns}) {
      reject_quantized(*block_of_column_, concat("must have one entry for each of ", columns, " inputs"));
    }
  }

  bool is_scattered() const { return codes_.is_scattered(); }

  void read(int64_t first, std::span<std::byte> into) const {
    auto* out = reinterpret_cast<float*>(into.data());
    const auto count = static_cast<int64_t>(into.size() / sizeof(float));
    for_each_box(shape_, {first, first + count}, [&](const Box& box, int64_t before) {
      for (int64_t i = 0; i < box[0].size(); ++i) {
        read_rectangle(box[0].begin + i, box[1], box[2], out + before + i * box[1].size() * box[2].size());
      }
    });
  }

 private:
  void read_rectangle(int64_t matrix, Range rows, Range columns, float* out) const {
    const Range row_blocks = blocks_of(rows, block_[0]);
    const Range column_blocks = blocks_of(block_of_column_ ? Range{0, shape_[2]} : columns, block_[1]);
    std::vector<float> scales = scales_.read(matrix, row_blocks, column_blocks);
    for (float& scale : scales) scale /= scale_divisor_;
    const std::vector<float> zeros =
        zeros_ ? zeros_->read(matrix, row_blocks, column_blocks) : std::vector<float>(scales.size());

    // Tiles are cut between the stored rows, so that no two read the same ones.
    const int64_t height = is_scattered() ? rows.size() : ceil_div(kTileElements, columns.size());
    const int64_t width = std::min(columns.size(), round_up(ceil_div(kTileElements, height), kFloatsInALine));
    const int64_t across = ceil_div(columns.size(), width);
    parallel_for(ceil_div(rows.size(), height) * across, [&](int64_t tile) {
      const int64_t top = rows.begin + tile / across * height, left = columns.begin + tile % across * width;
      const Range own_rows = rows.overlap({top, top + height}), own = columns.overlap({left, left + width});
      float* line = out + (top - rows.begin) * columns.size() + (left - columns.begin);
      codes_.read(matrix, own_rows, own, line, columns.size());
      const std::vector<int32_t> blocks = find_blocks(own, column_blocks);
      for (int64_t row = top; row < own_rows.end; ++row, line += columns.size()) {
        const int64_t at = (row / block_[0] - row_blocks.begin) * column_blocks.size();
        const float *zero = &zeros[at], *scale = &scales[at];
        for (int64_t i = 0; i < own.size(); ++i) line[i] = (line[i] - zero[blocks[i]]) * scale[blocks[i]];
        // In a loop of its own it cannot be fused with the product, which would round differently on some
        // CPUs.
        for (int64_t i = 0; offset_ != 0 && i < own.size(); ++i) line[i] += offset_;
      }
    });
  }

  // Each column's block, counted from the first of `blocks`.
  std::vector<int32_t> find_blocks(Range columns, Range blocks) const {
    if (block_of_column_) {
      std::vector<int32_t> found = read_elements<int32_t>(*block_of_column_, columns.begin, columns.size());
      if (const auto [least, most] = std::ranges::minmax(found); least < 0 || most >= blocks.end) {
        reject_quantized(*block_of_column_, concat("names the group ", least < 0 ? least : most,
                                                   ", but there are ", blocks.end));
      }
      return found;
    }
    std::vector<int32_t> found;
    found.reserve(columns.size());
    for (int64_t block = columns.begin / block_[1]; std::ssize(found) < columns.size(); ++block) {
      found.resize(std::min(columns.end, (block + 1) * block_[1]) - columns.begin,
                   static_cast<int32_t>(block - blocks.begin));
    }
    return found;
  }

  GridReader codes_, scales_;
  std::optional<GridReader> zeros_;
  std::optional<TensorSource> block_of_column_;
  std::array<int64_t, 3> shape_;  // Matrices, rows and columns.
  std::array<int64_t, 2> block_;
  float scale_divisor_, offset_;
};

}  // namespace

CodeBook code_book(int bits, const std::function<float(int64_t code)>& value_of) {
  std::vector<float> values(size_t{1} << bits);
  for (int64_t code = 0; code < std::ssize(values); ++code) values[code] = value_of(code);
  return std::make_shared<const std::vector<float>>(std::move(values));
}

CodeBook integer_codes(int bits, int64_t bias) {
  return code_book(bits, [=](int64_t code) { return static_cast<float>(code - bias); });
}

CodeBook fp4_codes() { return float_codes(2, 1, 7); }

Grid Grid::of_numbers(TensorSource stored, bool transposed) {
  static const CodeBook powers = code_book(
      8, [](int64_t code) { return code == 255 ? NAN : std::ldexp(1.0F, static_cast<int>(code) - 127); });
  static const std::map<std::string_view, CodeBook> books = {
      {"F32", nullptr},
      {"F16", float_codes(5, 10, 0x7bff)},
      {"BF16", float_codes(8, 7, 0x7f7f)},
      {"F8_E4M3", float_codes(4, 3, 0x7e)},
      {"F8_E5M2", float_codes(5, 2, 0x7b)},
      {"F8_E8M0", powers},
      {"U8", powers},
      {"I8", code_book(8, [](int64_t code) { return static_cast<float>(code < 128 ? code : code - 256); })}};
  const auto book = books.find(stored.tensor.dtype_name());
  if (book == books.end()) reject_quantized(stored, concat("cannot be in ", stored.tensor.dtype_name()));
  return {std::move(stored), book->second, transposed};
}

TensorSource dequantized(const std::string& name, QuantizedMatrix matrix) {
  int64_t elements = 1;
  const bool is_plausible = std::ranges::all_of(matrix.shape, [&](int64_t extent) {
    return extent > 0 && !__builtin_mul_overflow(elements, extent, &elements) && elements <= kWholeAxis;
  });
  if (matrix.shape.size() < 2 || !is_plausible) {
    reject_quantized(matrix.codes.stored, concat("cannot hold a matrix of shape [", join(matrix.shape), "]"));
  }
  TensorSource source{{name, matrix.shape, DType::Fp32}, matrix.codes.stored.file};
  const auto reader = std::make_shared<const MatrixReader>(std::move(matrix));
  source.read = std::bind_front(&MatrixReader::read, reader);
  return reader->is_scattered() ? with_read_ahead(std::move(source)) : source;
}

void reject_quantized(const TensorSource& stored, std::string_view why) {
  reject(stored.file, ": ", stored.tensor.name, " ", why,
         "; check \"quantization_config\" in config.json, or download the model again");
}

std::vector<float> read_floats(const TensorSource& stored, int64_t count) {
  return GridReader(Grid::of_numbers(stored), {1, count}).read(0, {0, 1}, {0, count});
}

}  // namespace shoal::hub
