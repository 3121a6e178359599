#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shoal/backend/kernels/common/kernel_set.h"

namespace shoal::kernels {

// The CPU's KernelSet. Each method is defined in the file that holds its SIMD code.
class CpuKernels final : public KernelSet {
 public:
  void update(const Formula& formula, float gradient_scale, const UpdateArrays& arrays) const override;
  void add_squares(const float* values, int64_t count, double* sum) const override;
  void rms_norm(const Matrix& x, Array weight, float epsilon, const Matrix& out) const override;
  void rms_norm_backward(const Matrix& x, Array weight, float epsilon, const Matrix& out_gradient,
                         const Matrix& x_gradient, float* weight_gradient) const override;
  void rotate(const Matrix& x, const RotaryArguments& rotary, const Matrix& out) const override;
  void gated_activation(Glu glu, int64_t count, Array gate, Array up, Array out) const override;
  void gated_activation_backward(Glu glu, int64_t count, Array gate, Array up, Array out_gradient,
                                 Array gate_gradient, Array up_gradient) const override;
};

// The SIMD instruction sets that both this build and this CPU support, best first. Kernels use the best one.
std::vector<std::string> instruction_sets();

// Makes every kernel use the named one. It must not be called while a kernel runs.
void force_instruction_set(std::string_view name);

}  // namespace shoal::kernels
