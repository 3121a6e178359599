#include "shoal/core/error.h"
#include "shoal/io/hub/quantized/formats.h"

namespace shoal::hub {
namespace {

constexpr int64_t kMaxStateBytes = 1 << 16;

CodeBook stored_code_book(const TensorSource& stored, int bits) {
  return std::make_shared<const std::vector<float>>(read_floats(stored, int64_t{1} << bits));
}

// The settings of one matrix, which are JSON in a tensor of bytes.
QuantizationConfig read_quant_state(const TensorSource& stored) {
  if (stored.tensor.bytes() > kMaxStateBytes) reject_quantized(stored, "is too long");
  const std::vector<char> text = read_elements<char>(stored, 0, stored.tensor.bytes());
  const std::string source = concat(stored.file, ": ", stored.tensor.name);
  return {parse_json({text.data(), text.size()}, source), source};
}

// With double quantization the scales are codes themselves.
TensorSource read_absmax(QuantizedFiles& files, const std::string& name, const QuantizationConfig& state) {
  if (state.value("nested_blocksize").is_null()) return files.take(name + ".absmax", {"F32", "F16", "BF16"});
  const Grid codes{files.take(name + ".absmax", {"U8"}),
                   stored_code_book(files.take(name + ".nested_quant_map"), 8)};
  const Json offset = state.value("nested_offset");
  if (!offset.is_number()) state.refuse("nested_offset", "it must be a number");
  return dequantized(name + ".absmax", {.shape = {1, codes.stored.tensor.elements()},
                                        .codes = codes,
                                        .block = {1, state.extent("nested_blocksize")},
                                        .scales = Grid::of_numbers(files.take(name + ".nested_absmax")),
                                        .offset = offset.get<float>()});
}

// Blocks run on from one row into the next, so the matrix is decoded as a single row. The codes' dtype may be
// any, since it only holds their bytes.
void add_4bit_matrix(QuantizedFiles& files, const std::string& name, const QuantizationConfig& state) {
  const Json sizes = state.value("shape");
  std::vector<int64_t> shape;
  int64_t elements = 1;
  const bool is_valid =
      sizes.is_array() && std::ranges::all_of(sizes, [&](const Json& size) {
        shape.push_back(size.is_number_integer() ? size.get<int64_t>() : 0);
        return shape.back() > 0 && !__builtin_mul_overflow(elements, shape.back(), &elements);
      });
  if (!is_valid) state.refuse("shape", "it must list positive whole numbers");
  const Grid codes{.stored = files.take(name),
                   .values = stored_code_book(files.take(name + ".quant_map"), 4),
                   .slots = {1, 0, 3, 2, 5, 4, 7, 6}};
  TensorSource matrix = dequantized(name, {.shape = {1, elements},
                                           .codes = codes,
                                           .block = {1, state.extent("blocksize")},
                                           .scales = Grid::of_numbers(read_absmax(files, name, state))});
  matrix.tensor.shape = shape;
  files.add(std::move(matrix));
}

// LLM.int8() keeps each row's largest magnitude, which the code 127 stands for.
void add_8bit_matrix(QuantizedFiles& files, const std::string& module) {
  const std::optional<TensorSource> format = files.take_if_present(module + ".weight_format", {"U8"});
  if (format && read_elements<uint8_t>(*format, 0, 1).front() != 0) {
    reject_quantized(*format, "names a GPU's tiled layout, and only rows can be read");
  }
  const TensorSource codes = files.take(module + ".weight", {"I8"}, 2);
  files.add(dequantized(module + ".weight", {.shape = codes.tensor.shape,
                                             .codes = Grid::of_numbers(codes),
                                             .block = {1, kWholeAxis},
                                             .scales = Grid::of_numbers(files.take(module + ".SCB")),
                                             .scale_divisor = 127}));
}

}  // namespace

// Each matrix has its own settings.
Dequantizer read_bitsandbytes(const QuantizationConfig& /*config*/) {
  return [](QuantizedFiles& files) {
    for (const char* ending : {".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"}) {
      for (const std::string& name : files.stems(ending)) {
        add_4bit_matrix(files, name, read_quant_state(files.take(name + ending, {"U8"})));
      }
    }
    for (const std::string& module : files.stems(".SCB")) add_8bit_matrix(files, module);
  };
}

}  // namespace shoal::hub
