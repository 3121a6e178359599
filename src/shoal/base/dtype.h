#pragma once

#include <cstdint>
#include <string_view>

namespace shoal {

// The floating-point formats of weights and activations.
enum class DType { Fp32, Fp16, Bf16 };

constexpr int64_t bytes_of(DType dtype) { return dtype == DType::Fp32 ? 4 : 2; }

// As the --dtype flag spells it.
constexpr std::string_view name_of(DType dtype) {
  return dtype == DType::Fp32 ? "fp32" : (dtype == DType::Fp16 ? "fp16" : "bf16");
}

}  // namespace shoal
