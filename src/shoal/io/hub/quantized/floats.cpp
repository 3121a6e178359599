// The formats whose codes are small floating-point numbers: FP8 and MXFP4.
#include "shoal/io/hub/quantized/formats.h"

namespace shoal::hub {

Dequantizer read_fp8(const QuantizationConfig& config) {
  config.choice("expert_dtype", {"fp8"});
  const std::array<int64_t, 2> block = config.extents("weight_block_size", Json::array({128, 128}));
  return [block](QuantizedFiles& files) {
    const auto add = [&](const std::string& name, const std::string& scale_name) {
      const TensorSource codes = files.take(name, {"F8_E4M3", "F8_E5M2"}), scales = files.take(scale_name);
      const std::vector<int64_t>& shape = codes.tensor.shape;
      const bool has_one_scale = scales.tensor.elements() == (shape.size() == 3 ? shape[0] : 1);
      files.add(dequantized(name, {.shape = shape,
                                   .codes = Grid::of_numbers(codes),
                                   .block = has_one_scale ? std::array{kWholeAxis, kWholeAxis} : block,
                                   .scales = Grid::of_numbers(scales)}));
    };
    // Despite its name, this scale multiplies too. Stacks of experts have no ".weight" before it.
    for (const std::string& name : files.stems("_scale_inv")) add(name, name + "_scale_inv");
    for (const char* ending : {".weight_scale", ".qscale_weight"}) {
      for (const std::string& module : files.stems(ending)) add(module + ".weight", module + ending);
    }
  };
}

// gpt-oss's experts, as [experts, outputs, inputs / 32, 16] bytes. Its plain stacks have the inputs first.
Dequantizer read_mxfp4(const QuantizationConfig& /*config*/) {
  return [](QuantizedFiles& files) {
    constexpr int64_t kGroup = 32;
    for (const std::string& name : files.stems("_blocks")) {
      Grid codes{files.take(name + "_blocks", {"U8"}, 4), fp4_codes(), /*transposed=*/true};
      const std::vector<int64_t> stored = codes.stored.tensor.shape;
      if (stored[3] != kGroup / 2) reject_quantized(codes.stored, "must have blocks of 16 bytes");
      codes.stored.tensor.shape = {stored[0], stored[1], stored[2] * stored[3]};
      const TensorSource scales = files.take(name + "_scales", {"U8", "F8_E8M0"});
      files.add(dequantized(name, {.shape = {stored[0], stored[2] * kGroup, stored[1]},
                                   .codes = codes,
                                   .block = {kGroup, 1},
                                   .scales = Grid::of_numbers(scales, /*transposed=*/true)}));
    }
  };
}

}  // namespace shoal::hub
