#pragma once

#include "shoal/backend/kernels/common/kernel_set.h"
#include "shoal/backend/kernels/cpu/rms_norm.h"
#include "shoal/backend/kernels/cpu/rotary.h"
#include "shoal/backend/kernels/cpu/swiglu.h"
#include "shoal/backend/kernels/cpu/update.h"

namespace shoal::kernels {

class CpuKernels final : public KernelSet {
 public:
  void update(const Formula& formula, float gradient_scale, const UpdateArrays& arrays) const override {
    kernels::update(formula, gradient_scale, arrays);
  }

  void rms_norm(const Matrix& x, Array weight, float epsilon, const Matrix& out) const override {
    kernels::rms_norm(x, weight, epsilon, out);
  }

  void rms_norm_backward(const Matrix& x, Array weight, float epsilon, const Matrix& out_gradient,
                         const Matrix& x_gradient, float* weight_gradient) const override {
    kernels::rms_norm_backward(x, weight, epsilon, out_gradient, x_gradient, weight_gradient);
  }

  void rotate(const Matrix& x, const Matrix& cos, const Matrix& sin, int64_t head_dim, bool reverse,
              const Matrix& out) const override {
    kernels::rotate(x, cos, sin, head_dim, reverse, out);
  }

  void swiglu(int64_t count, Array gate, Array up, Array out) const override {
    kernels::swiglu(count, gate, up, out);
  }

  void swiglu_backward(int64_t count, Array gate, Array up, Array out_gradient, Array gate_gradient,
                       Array up_gradient) const override {
    kernels::swiglu_backward(count, gate, up, out_gradient, gate_gradient, up_gradient);
  }

  void add_squares(const float* values, int64_t count, double* sum) const override {
    *sum += sum_of_squares(values, count);
  }
};

}  // namespace shoal::kernels
