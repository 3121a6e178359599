#include "shoal/core/error.h"
#include "shoal/io/hub/quantized/formats.h"

namespace shoal::hub {
namespace {

// How one of the "config_groups" quantizes weights.
struct Scheme {
  int bits;
  bool is_float;
  bool is_symmetric;
  std::array<int64_t, 2> block;

  bool operator==(const Scheme&) const = default;
};

void check_format(const QuantizationConfig& config) {
  config.choice("format", {"pack-quantized", "float-quantized", "int-quantized", "naive-quantized",
                           "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
                           "mixed-precision", "dense"});
}

Scheme read_scheme(const QuantizationConfig& weights) {
  const bool is_float = weights.choice("type", {"int", "float"}) == "float";
  Scheme scheme{.bits = is_float ? weights.choice("num_bits", {8, 4})
                                 : weights.choice("num_bits", {8, 1, 2, 3, 4, 5, 6, 7}),
                .is_float = is_float,
                .is_symmetric = weights.choice("symmetric", {true, false}),
                .block = {kWholeAxis, kWholeAxis}};
  const Json strategy =
      weights.choice("strategy", {nullptr, "tensor", "channel", "group", "tensor_group", "block"});
  if (strategy == "block") {
    scheme.block = weights.extents("block_structure");
  } else if (strategy == "channel") {
    scheme.block = {1, kWholeAxis};
  } else if (strategy != "tensor" && !(strategy.is_null() && weights.value("group_size").is_null())) {
    scheme.block = {1, weights.extent("group_size")};
  }
  return scheme;
}

// Sets the shape and the codes.
void find_codes(QuantizedFiles& files, const std::string& name, const Scheme& scheme,
                QuantizedMatrix& matrix) {
  if (!files.has(name + "_packed")) {
    matrix.codes =
        Grid::of_numbers(files.take(name, scheme.is_float ? NameList{"F8_E4M3", "F8_E5M2"} : NameList{"I8"}));
    matrix.shape = matrix.codes.stored.tensor.shape;
  } else if (scheme.is_float) {
    matrix.codes = {files.take(name + "_packed", {"U8"}, 2), fp4_codes()};
    matrix.shape = matrix.codes.stored.tensor.shape;
    matrix.shape.back() *= 2;
  } else {
    matrix.codes = {files.take(name + "_packed", {"I32"}, 2),
                    integer_codes(scheme.bits, 1 << (scheme.bits - 1))};
    const TensorSource shape = files.take(name + "_shape", {"I64", "I32"});
    if (shape.tensor.elements() != 2) reject_quantized(shape, "must hold two numbers");
    if (shape.tensor.other_dtype == "I64") {
      matrix.shape = read_elements<int64_t>(shape, 0, 2);
    } else {
      std::ranges::copy(read_elements<int32_t>(shape, 0, 2), std::back_inserter(matrix.shape));
    }
  }
}

TensorSource read_compressed_matrix(QuantizedFiles& files, const std::string& name, const Scheme& scheme) {
  QuantizedMatrix matrix{.block = scheme.block};
  matrix.scales = Grid::of_numbers(files.take(name + "_scale"));
  find_codes(files, name, scheme, matrix);
  if (!scheme.is_symmetric || files.has(name + "_zero_point")) {
    const TensorSource zeros = files.take(name + "_zero_point", {"I32", "I8", "F8_E4M3"});
    matrix.zeros =
        zeros.tensor.other_dtype == "I32"
            ? Grid{.stored = zeros, .values = matrix.codes.values, .transposed = true, .packed_down = true}
            : Grid::of_numbers(zeros);
  }
  // An index that calibration never filled holds -1.
  const std::optional<TensorSource> groups = files.take_if_present(name + "_g_idx", {"I32"});
  if (groups && read_elements<int32_t>(*groups, 0, 1).front() != -1) matrix.block_of_column = groups;
  if (const auto divisor = files.take_if_present(name + "_global_scale")) {
    matrix.scale_divisor = read_floats(*divisor, 1).front();
  }
  return dequantized(name, std::move(matrix));
}

// The groups choose their modules by class and by transformers' names in memory, neither of which the files
// have. The tensors' dtypes and shapes tell as much.
void add_compressed_matrix(QuantizedFiles& files, const std::string& name, std::span<const Scheme> schemes) {
  std::optional<TensorSource> found;
  std::array<int64_t, 3> layout{};
  std::exception_ptr misfit;
  for (const Scheme& scheme : schemes) {
    std::optional<TensorSource> matrix;
    try {
      matrix = read_compressed_matrix(files, name, scheme);
    } catch (const InputError&) {
      if (!misfit) misfit = std::current_exception();
      continue;
    }
    const std::vector<int64_t>& shape = matrix->tensor.shape;
    const std::array<int64_t, 3> own = {files.has(name) || scheme.is_float ? 0 : scheme.bits,
                                        std::min(scheme.block[0], shape[shape.size() - 2]),
                                        std::min(scheme.block[1], shape.back())};
    if (found && own != layout) reject_quantized(*matrix, "fits several of the \"config_groups\"");
    found = std::move(matrix);
    layout = own;
  }
  if (found) return files.add(std::move(*found));
  if (misfit) std::rethrow_exception(misfit);
  reject_quantized(files.take(name + "_scale"), "belongs to none of the \"config_groups\"");
}

}  // namespace

Dequantizer read_compressed_tensors(const QuantizationConfig& config) {
  check_format(config);
  if (!config.value("transform_config").empty())
    config.refuse("transform_config", "transforms are not supported");
  // Zeros that are stored as such need nothing.
  if (!config.value("sparsity_config").empty()) config.within("sparsity_config").choice("format", {"dense"});
  std::vector<Scheme> schemes;
  const QuantizationConfig groups = config.value("config_groups").empty() ? QuantizationConfig{Json::object()}
                                                                          : config.within("config_groups");
  for (const auto& [key, value] : groups.json.items()) {
    const QuantizationConfig group = groups.within(key);
    check_format(group);
    if (group.value("weights").is_null()) continue;
    const Scheme scheme = read_scheme(group.within("weights"));
    if (std::ranges::count(schemes, scheme) == 0) schemes.push_back(scheme);
  }
  return [schemes](QuantizedFiles& files) {
    for (const std::string& module : files.stems(".weight_scale")) {
      add_compressed_matrix(files, module + ".weight", schemes);
    }
  };
}

}  // namespace shoal::hub
