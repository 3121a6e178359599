#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <string>
#include <tuple>
#include <vector>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/kernels/common/activation.h"
#include "shoal/backend/kernels/cpu/cpu_kernels.h"
#include "shoal/core/error.h"

namespace shoal::testing {

// What a long fp32 sum gathers, relative to the largest value.
inline constexpr double kFp32Tolerance = 5e-6;

// Runs a test on each instruction set of this machine, in each dtype.
class EveryKernel : public ::testing::TestWithParam<std::tuple<std::string, DType>> {
 public:
  static auto cases() {
    return ::testing::Combine(::testing::ValuesIn(kernels::instruction_sets()),
                              ::testing::Values(DType::Fp32, DType::Bf16, DType::Fp16));
  }

  static std::string case_name(const ::testing::TestParamInfo<ParamType>& info) {
    return concat(std::get<0>(info.param), "_", name_of(std::get<1>(info.param)));
  }

 protected:
  void SetUp() override {
    kernels::force_instruction_set(std::get<0>(GetParam()));
    accelerator::force_plain_forms(false);
    at::manual_seed(0);
  }

  void TearDown() override {
    kernels::force_instruction_set(kernels::instruction_sets().front());
    accelerator::force_plain_forms(false);
  }

  static DType dtype() { return std::get<1>(GetParam()); }
  static at::ScalarType scalar_type() { return accelerator::scalar_type(dtype()); }
  static at::Tensor random(at::IntArrayRef shape) { return at::randn(shape).to(scalar_type()); }

  // In 16 bits, one rounding.
  static double tolerance() {
    return dtype() == DType::Fp32 ? kFp32Tolerance : (dtype() == DType::Fp16 ? 0x1p-10 : 0x1p-7);
  }
};

inline double relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  ensure(actual.sizes() == expected.sizes(), "shapes differ: ", actual.sizes(), " and ", expected.sizes());
  const at::Tensor wide = expected.to(at::kDouble);
  return (actual.to(at::kDouble) - wide).abs().max().item<double>() /
         std::max(wide.abs().max().item<double>(), 1e-30);
}

inline constexpr kernels::Activation kActivations[] = {
    kernels::Activation::Silu, kernels::Activation::Gelu,    kernels::Activation::GeluTanh,
    kernels::Activation::Relu, kernels::Activation::Sigmoid, kernels::Activation::Tanh};

inline at::Tensor exact_activation(const at::Tensor& x, kernels::Activation activation) {
  using kernels::Activation;
  if (activation == Activation::Silu) return x / (1 + (-x).exp());
  if (activation == Activation::Gelu) return x / 2 * (1 + (x / std::sqrt(2.0)).erf());
  if (activation == Activation::GeluTanh) {
    return x / 2 * (1 + (std::sqrt(2 / M_PI) * (x + 0.044715 * x.pow(3))).tanh());
  }
  if (activation == Activation::Relu) return x * x.gt(0);
  if (activation == Activation::Tanh) return x.tanh();
  return 1 / (1 + (-x).exp());
}

// Every activation, and a clamped form whose limit is exact in 16 bits and within the tests' values.
inline std::vector<kernels::Glu> every_glu() {
  std::vector<kernels::Glu> all(std::begin(kActivations), std::end(kActivations));
  all.emplace_back(1.25F, 1.702F);
  return all;
}

inline at::Tensor exact_glu(const at::Tensor& gate, const at::Tensor& up, kernels::Glu glu) {
  if (!glu.is_clamped()) return exact_activation(gate, glu.activation) * up;
  const at::Tensor capped = at::where(gate > glu.limit, glu.limit, gate);
  return capped / (1 + (-glu.alpha * capped).exp()) *
         (at::where(up.abs() > glu.limit, up.sign() * glu.limit, up) + 1);
}

}  // namespace shoal::testing
