// How weights are quantized, on every device. docs/quantization.md explains the choices.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

namespace shoal {

enum class Quantization { Int8, Int4 };

// As the --quantize flag spells it.
constexpr std::string_view name_of(Quantization kind) { return kind == Quantization::Int8 ? "int8" : "int4"; }

constexpr std::optional<Quantization> quantization_named(std::string_view name) {
  for (const Quantization kind : {Quantization::Int8, Quantization::Int4}) {
    if (name == name_of(kind)) return kind;
  }
  return std::nullopt;
}

namespace kernels {

inline constexpr int64_t kUsualGroup = 32;
inline constexpr float kZeroParts = 16;

// In each row of a weight, every `group` consecutive inputs share a bf16 scale, and the last group is padded
// with zeros. An int4 group also has a zero point of one byte.
//   int8: weight = scale * code, with a code from -127 to 127.
//   int4: weight = scale * (code - zero / kZeroParts), with a code from 0 to 15.
struct QuantConfig {
  Quantization kind;
  int64_t group = kUsualGroup;  // The only other size is kUsualGroup / 2.

  constexpr bool has_zeros() const { return kind == Quantization::Int4; }
  constexpr int64_t groups(int64_t inputs) const { return (inputs + group - 1) / group; }

  // The size of one group's codes, and of the group with its scale and zero point.
  constexpr int64_t code_bytes() const { return kind == Quantization::Int4 ? group / 2 : group; }
  constexpr int64_t bytes() const { return code_bytes() + 2 + (has_zeros() ? 1 : 0); }

  bool operator==(const QuantConfig&) const = default;
};

// An int4 group's scale and zero point are fitted by least squares, alternating between choosing the codes
// and refitting the line. The weights are first rounded to integers from 0 to kFitGrid. That makes every sum
// exact in any order, so all devices and instruction sets choose the same codes.
inline constexpr float kFitGrid = 240;
inline constexpr int kFitRounds = 2;
// Each end of the range counts as this many extra weights in the fit, since clipping a large weight hurts
// most.
inline constexpr float kEndWeight = 1;
// Keeps a group of zeros from dividing by zero.
inline constexpr float kLeastRange = 1e-20F;

// A quantized matrix [outputs, inputs] as GPUs hold it: three arrays with a row for each output. A byte of
// int4 has the earlier input in its low half.
struct QuantizedMatrix {
  const uint32_t* codes;
  const uint16_t* scales;
  const uint8_t* zeros;
  int64_t inputs;
  QuantConfig quant_config;
};

}  // namespace kernels
}  // namespace shoal
