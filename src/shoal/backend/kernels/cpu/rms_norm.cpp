#include <cmath>
#include <vector>

#include "shoal/backend/kernels/cpu/cpu_kernels.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/rms_norm.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/simd-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockRows = 64;

float inverse_root_mean_square(Array row, int64_t width, float epsilon) {
  const float squares = sum_over(width, [&](auto d, int64_t i) HWY_ATTR {
    const auto value = load(d, row, i);
    return hn::Mul(value, value);
  });
  return 1 / std::sqrt(squares / width + epsilon);
}

void forward_row(Array x, Array weight, int64_t width, float epsilon, Array out) {
  const float inverse = inverse_root_mean_square(x, width, epsilon);
  for_each_vector(width, [&](auto d, int64_t i) HWY_ATTR {
    store(hn::Mul(hn::Mul(load(d, x, i), hn::Set(d, inverse)), load(d, weight, i)), d, out, i);
  });
}

void backward_row(Array x, Array weight, int64_t width, float epsilon, Array out_gradient, Array x_gradient,
                  float* weight_gradient) {
  const float inverse = inverse_root_mean_square(x, width, epsilon);
  const float dot = sum_over(width, [&](auto d, int64_t i) HWY_ATTR {
    return hn::Mul(hn::Mul(load(d, out_gradient, i), load(d, weight, i)), load(d, x, i));
  });
  const float along_x = dot * inverse / width;
  for_each_vector(width, [&](auto d, int64_t i) HWY_ATTR {
    const auto gradient = load(d, out_gradient, i);
    const auto normed = hn::Mul(load(d, x, i), hn::Set(d, inverse));
    const auto across = hn::NegMulAdd(normed, hn::Set(d, along_x), hn::Mul(gradient, load(d, weight, i)));
    store(hn::Mul(across, hn::Set(d, inverse)), d, x_gradient, i);
    hn::StoreU(hn::MulAdd(gradient, normed, hn::LoadU(d, weight_gradient + i)), d, weight_gradient + i);
  });
}

void rms_norm(const Matrix& x, Array weight, float epsilon, const Matrix& out) {
  parallel_blocks(x.rows, kBlockRows, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      forward_row(x.at(row), weight, x.columns, epsilon, out.at(row));
    }
  });
}

void rms_norm_backward(const Matrix& x, Array weight, float epsilon, const Matrix& out_gradient,
                       const Matrix& x_gradient, float* weight_gradient) {
  const int64_t width = x.columns;
  const int64_t blocks = ceil_div(x.rows, kBlockRows);
  std::vector<float> block_sums(blocks * width);
  parallel_blocks(x.rows, kBlockRows, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      backward_row(x.at(row), weight, width, epsilon, out_gradient.at(row), x_gradient.at(row),
                   &block_sums[begin / kBlockRows * width]);
    }
  });
  for (int64_t block = 0; block < blocks && weight_gradient != nullptr; ++block) {
    for (int64_t i = 0; i < width; ++i) weight_gradient[i] += block_sums[block * width + i];
  }
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(rms_norm);
HWY_EXPORT(rms_norm_backward);

void CpuKernels::rms_norm(const Matrix& x, Array weight, float epsilon, const Matrix& out) const {
  HWY_DYNAMIC_DISPATCH(rms_norm)(x, weight, epsilon, out);
}

void CpuKernels::rms_norm_backward(const Matrix& x, Array weight, float epsilon, const Matrix& out_gradient,
                                   const Matrix& x_gradient, float* weight_gradient) const {
  HWY_DYNAMIC_DISPATCH(rms_norm_backward)(x, weight, epsilon, out_gradient, x_gradient, weight_gradient);
}

}  // namespace shoal::kernels
#endif
