#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

namespace shoal {

// The floating-point formats of weights and activations.
enum class DType { Fp32, Fp16, Bf16 };

constexpr int64_t bytes_of(DType dtype) { return dtype == DType::Fp32 ? 4 : 2; }

// Returns the name that the --dtype flag uses.
constexpr std::string_view name_of(DType dtype) {
  return dtype == DType::Fp32 ? "fp32" : (dtype == DType::Fp16 ? "fp16" : "bf16");
}

constexpr std::optional<DType> dtype_named(std::string_view name) {
  for (const DType dtype : {DType::Fp32, DType::Fp16, DType::Bf16}) {
    if (name == name_of(dtype)) return dtype;
  }
  return std::nullopt;
}

}  // namespace shoal
