#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "shoal/backend/kernels/cpu/packed_matrix.h"
#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/quantized_rows.h"
#include "shoal/core/dtype.h"

namespace shoal::ops {

// How a weight is stored: as codes if it has a coding, and otherwise in the dtype.
struct WeightFormat {
  WeightFormat(DType floats, std::optional<kernels::QuantConfig> codes = {})
      : dtype(floats), quant_config(codes) {}

  int64_t row_bytes(int64_t inputs) const {
    return quant_config ? quant_config->groups(inputs) * quant_config->bytes() : inputs * bytes_of(dtype);
  }

  DType dtype;
  std::optional<kernels::QuantConfig> quant_config;
};

// A matrix [outputs, inputs] for generation, held once, in the order that this device's products read it.
// Activations are fp32, and on the CPU a row's result does not depend on the other rows or the thread count.
class PackedWeight {
 public:
  PackedWeight(int64_t outputs, int64_t inputs, const WeightFormat& format);

  // Several of one shape, laid out so that a GPU can multiply by them all at once.
  static std::vector<PackedWeight> stack(int64_t count, int64_t outputs, int64_t inputs,
                                         const WeightFormat& format);

  int64_t outputs() const { return outputs_; }
  int64_t inputs() const { return inputs_; }

  // Fills the rows from `first` on with [count, inputs] values of any dtype; a transposed view will do.
  void set_rows(int64_t first, const at::Tensor& values);

  // The rows that `ids` name, in fp32, so that a tied embedding needs no copy of its own.
  at::Tensor rows(const at::Tensor& ids) const;

  // For the operations: the CPU kernels' format, or else the codes, if there are any.
  const std::optional<kernels::PackedMatrix>& packed() const { return packed_; }
  const std::optional<QuantizedRows>& quantized() const { return quantized_; }

  // Unless it is packed, the matrix as the plain forms take it. Codes are widened into a new tensor.
  at::Tensor plain() const;

 private:
  PackedWeight part(int64_t first, int64_t count) const;

  int64_t outputs_, inputs_;
  at::Tensor storage_;
  std::optional<kernels::PackedMatrix> packed_;  // Points into the storage.
  std::optional<QuantizedRows> quantized_;       // Instead of the storage.
};

// x [tokens, inputs] times the weight's transpose, plus an fp32 bias unless it is undefined.
at::Tensor linear(const at::Tensor& x, const PackedWeight& weight, const at::Tensor& bias = {});

// activation(gate x) * (up x), where the weight's rows are the gate's and then the up matrix's.
at::Tensor gated_linear(const at::Tensor& x, const PackedWeight& gate_up, Activation activation);

}  // namespace shoal::ops
