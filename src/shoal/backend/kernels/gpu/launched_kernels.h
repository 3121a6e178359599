#pragma once

#include "shoal/backend/kernels/common/kernel_set.h"
#include "shoal/backend/kernels/gpu/activation.h"
#include "shoal/backend/kernels/gpu/paged_attention.h"
#include "shoal/backend/kernels/gpu/quantized.h"
#include "shoal/backend/kernels/gpu/queue.h"
#include "shoal/backend/kernels/gpu/rms_norm.h"
#include "shoal/backend/kernels/gpu/rotary.h"
#include "shoal/backend/kernels/gpu/update.h"

namespace shoal::kernels::gpu {

// Implements GpuKernelSet for CUDA, SYCL or the tests' host, as the Launcher decides. queue.h and
// work_group.h describe what a Launcher must provide.
template <typename Launcher>
class LaunchedKernels final : public GpuKernelSet {
 public:
  explicit LaunchedKernels(DeviceHooks hooks) : queue_(hooks) {}

  void update(const Formula& formula, float gradient_scale, const UpdateArrays& arrays) const override {
    gpu::update(queue_, formula, gradient_scale, arrays);
  }

  void add_squares(const float* values, int64_t count, double* sum) const override {
    gpu::add_squares(queue_, values, count, sum);
  }

  void rms_norm(const Matrix& x, Array weight, float epsilon, const Matrix& out) const override {
    gpu::rms_norm(queue_, x, weight, epsilon, out);
  }

  void rms_norm_backward(const Matrix& x, Array weight, float epsilon, const Matrix& out_gradient,
                         const Matrix& x_gradient, float* weight_gradient) const override {
    gpu::rms_norm_backward(queue_, x, weight, epsilon, out_gradient, x_gradient, weight_gradient);
  }

  void rotate(const Matrix& x, const RotaryArguments& rotary, const Matrix& out) const override {
    gpu::rotate(queue_, x, rotary, out);
  }

  void gated_activation(Glu glu, int64_t count, Array gate, Array up, Array out) const override {
    run_packets<GatedActivation>(queue_, glu, count, gate, up, out);
  }

  void gated_activation_backward(Glu glu, int64_t count, Array gate, Array up, Array out_gradient,
                                 Array gate_gradient, Array up_gradient) const override {
    run_packets<GatedActivationBackward>(queue_, glu, count, gate, up, out_gradient, gate_gradient,
                                         up_gradient);
  }

  void store_in_cache(const Matrix& keys, const Matrix& values, const KvLayer& cache,
                      const TokenPlaces& places) const override {
    queue_.run_each(keys.rows * keys.columns, StoreInCache{keys, values, cache, places});
  }

  void attend_cached(const CachedAttention& attention, const Matrix& out) const override {
    gpu::attend_cached(queue_, attention, out);
  }

  void multiply_quantized(const Matrix& x, const QuantizedMatrix& weights, const int64_t* picks,
                          const Matrix& out) const override {
    gpu::multiply_quantized(queue_, x, weights, picks, out);
  }

  void dequantize(const QuantizedMatrix& weights, const Matrix& out) const override {
    gpu::dequantize(queue_, weights, out);
  }

 private:
  Queue<Launcher> queue_;
};

}  // namespace shoal::kernels::gpu
