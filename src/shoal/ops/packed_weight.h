#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "shoal/base/dtype.h"
#include "shoal/kernels/cpu/packed_matrix.h"

namespace shoal::ops {

// A matrix [outputs, inputs] for generation, held once, in the order that this device's products read it.
// Activations are fp32, and on the CPU a row's result does not depend on the other rows or the thread count.
class PackedWeight {
 public:
  PackedWeight(int64_t outputs, int64_t inputs, DType dtype);

  // Several of one shape, laid out so that a GPU can multiply by them all at once.
  static std::vector<PackedWeight> stack(int64_t count, int64_t outputs, int64_t inputs, DType dtype);

  int64_t outputs() const { return outputs_; }
  int64_t inputs() const { return inputs_; }

  // Fills the rows from `first` on with [count, inputs] values of any dtype; a transposed view will do.
  void set_rows(int64_t first, const at::Tensor& values);

  // The rows that `ids` name, in fp32, so that a tied embedding needs no copy of its own.
  at::Tensor rows(const at::Tensor& ids) const;

  // For the operations: the kernels' format, or else the matrix as the plain forms take it.
  const std::optional<kernels::PackedMatrix>& packed() const { return packed_; }
  const at::Tensor& plain() const;

 private:
  explicit PackedWeight(const at::Tensor& plain)
      : outputs_(plain.size(0)), inputs_(plain.size(1)), storage_(plain) {}

  int64_t outputs_, inputs_;
  at::Tensor storage_;
  std::optional<kernels::PackedMatrix> packed_;  // Points into the storage.
};

// x [tokens, inputs] times the weight's transpose, plus an fp32 bias unless it is undefined.
at::Tensor linear(const at::Tensor& x, const PackedWeight& weight, const at::Tensor& bias = {});

// SiLU(gate x) * (up x), where the weight's rows are the gate's and then the up matrix's.
at::Tensor gated_linear(const at::Tensor& x, const PackedWeight& gate_up);

}  // namespace shoal::ops
