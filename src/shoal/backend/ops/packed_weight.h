#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "shoal/backend/kernels/cpu/packed_matrix.h"
#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/matmul.h"
#include "shoal/backend/ops/parameter.h"
#include "shoal/backend/ops/quantized_rows.h"
#include "shoal/core/dtype.h"
#include "shoal/core/layout/range.h"

namespace shoal::ops {

// How a weight is stored: quantized if it has a QuantConfig, and otherwise in the dtype.
struct WeightFormat {
  WeightFormat(DType floats, std::optional<kernels::QuantConfig> codes = {}, bool rounds = false)
      : dtype(floats), quant_config(codes), rounds_inputs(rounds) {}

  int64_t row_bytes(int64_t inputs) const {
    return quant_config ? quant_config->groups(inputs) * quant_config->bytes() : inputs * bytes_of(dtype);
  }

  DType dtype;
  std::optional<kernels::QuantConfig> quant_config;

  // Lets products with bf16 weights round their inputs to bf16 too, on a CPU where that is faster.
  bool rounds_inputs;
};

// A frozen matrix [outputs, inputs], stored in the layout that this device's generation kernels read. Copies
// of the object share their storage.
class PackedWeight {
 public:
  PackedWeight(int64_t outputs, int64_t inputs, const WeightFormat& format);

  // Makes several matrices of one shape. On a GPU they share one buffer, so one kernel can read them all.
  static std::vector<PackedWeight> stack(int64_t count, int64_t outputs, int64_t inputs,
                                         const WeightFormat& format);

  int64_t outputs() const { return outputs_; }
  int64_t inputs() const { return inputs_; }
  DType dtype() const { return dtype_; }  // The format's, even for a quantized weight.

  // Makes linear and differentiable_linear take only these inputs, with zeros for the others. A row-parallel
  // shard can then hold whole groups, and so the same codes as the unsplit matrix.
  void use_inputs(layout::Range used) { used_inputs_ = used; }
  layout::Range used_inputs() const { return used_inputs_; }
  bool is_padded() const { return used_inputs_.size() != inputs_; }

  // Whether products do round their inputs to bf16; see WeightFormat::rounds_inputs.
  bool is_paired() const { return packed_ && packed_->is_paired; }

  // Adds those zeros to x. It is differentiable.
  at::Tensor padded(const at::Tensor& x) const;

  // Fills the rows from `first` on with [count, inputs] values of any dtype, which may be a transposed view.
  void set_rows(int64_t first, const at::Tensor& values);

  // Stores the same values in fewer bytes where the CPU's kernels can; see kernels::compressed_bytes. No row
  // can be set afterwards.
  void compress();

  // Returns the rows that `ids` name, in fp32. A tied embedding thus needs no second copy for lookups.
  at::Tensor rows(const at::Tensor& ids) const;

  // With W as the rows `outputs` of this matrix, this computes x W as matmul_into would if W were a tensor of
  // dtype(). It dequantizes one block at a time. The weight must not be compressed.
  void multiply_transposed_into(const at::Tensor& out, const at::Tensor& x, layout::Range outputs,
                                const Product& product = {}) const;

  // Training's x Wᵀ, plus the bias if it is defined. It is generation's product if `as_generation`, or if x
  // has 16 bits and rounding it to int8 instead is faster. Otherwise W is dequantized as above.
  void forward_into(const at::Tensor& out, const at::Tensor& x, layout::Range outputs, const at::Tensor& bias,
                    bool as_generation) const;

  // The CPU kernels' panels, or the quantized codes for other devices. At most one of them exists.
  const std::optional<kernels::PackedMatrix>& packed() const { return packed_; }
  const std::optional<QuantizedRows>& quantized() const { return quantized_; }

  // Returns the matrix as an ordinary tensor, dequantized if need be. It must not be stored in CPU panels.
  at::Tensor plain() const;

 private:
  PackedWeight part(int64_t first, int64_t count) const;
  int64_t rows_at_once() const;
  void multiply_into(const at::Tensor& out, const at::Tensor& x, layout::Range outputs,
                     const Product& product) const;

  int64_t outputs_, inputs_;
  layout::Range used_inputs_;
  DType dtype_;
  at::Tensor storage_;
  std::optional<kernels::PackedMatrix> packed_;        // Points into the storage.
  std::shared_ptr<const kernels::Outliers> outliers_;  // It points to these too, once it is compressed.
  std::optional<QuantizedRows> quantized_;             // If set, there is no storage_.
};

// Generation's product: fp32 x [tokens, inputs] times the weight's transpose, plus an fp32 bias if defined.
// On the CPU, a row's result depends on neither the other rows nor the thread count, and a quantized weight
// rounds x to int8.
at::Tensor linear(const at::Tensor& x, const PackedWeight& weight, const at::Tensor& bias = {});

// PackedWeight::forward_into with a graph. The bias may be null, and the result has x's dtype.
at::Tensor differentiable_linear(const at::Tensor& x, const PackedWeight& weight, layout::Range outputs,
                                 Parameter* bias = nullptr, const ForwardOptions& options = {});

// activation(gate x) * (up x), where the weight's rows are the gate's and then the up matrix's.
at::Tensor gated_linear(const at::Tensor& x, const PackedWeight& gate_up, Activation activation);

}  // namespace shoal::ops
