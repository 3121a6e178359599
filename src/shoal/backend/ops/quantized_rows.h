#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/backend/kernels/common/quantization.h"
#include "shoal/core/dtype.h"

namespace shoal::ops {

// A quantized matrix [outputs, inputs] in ordinary tensors, for GPUs and the plain forms. Its rounding is the
// specification of the CPU's panels too. Tokens are not rounded here. Copies share their values.
class QuantizedRows {
 public:
  // `dtype` is what a GPU widens the weights to for its library's products.
  QuantizedRows(int64_t outputs, int64_t inputs, kernels::QuantConfig quant_config, DType dtype);

  int64_t outputs() const { return codes_.size(0); }
  QuantizedRows part(int64_t first, int64_t count) const;

  // Quantizes [outputs, inputs] values.
  void assign(const at::Tensor& values) const;

  // The rows that `ids` name, in fp32.
  at::Tensor rows(const at::Tensor& ids) const;

  // All of them, as matmul takes them best on this device.
  at::Tensor dequantized() const;

  // fp32 x [tokens, inputs] times the transpose.
  at::Tensor multiply(const at::Tensor& x) const;

  // Whether a GPU should multiply so many rows by the codes themselves, rather than widen them first.
  static bool suits_decode_kernel(int64_t rows);

  // Whether this is the part that lies `index` of its own size after `first`.
  bool follows(const QuantizedRows& first, int64_t index) const;

  // With that kernel. `picks`, if defined, is int64 [tokens, choices] and names such parts after this one.
  // Then x has a row for each token or for each choice, and the result has one for each choice.
  at::Tensor decode(const at::Tensor& x, const at::Tensor& picks = {}) const;

  kernels::QuantizedMatrix raw() const;

 private:
  at::Tensor plain_values() const;

  int64_t inputs_;
  kernels::QuantConfig quant_config_;
  DType dtype_;
  at::Tensor codes_;           // [outputs, groups, a group's bytes]
  at::Tensor scales_, zeros_;  // [outputs, groups, 1]. int8 has no zeros, and so 0 in the last place.
};

}  // namespace shoal::ops
