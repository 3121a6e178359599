#pragma once

#include <functional>

#include "shoal/backend/ops/packed_lora.h"
#include "shoal/backend/ops/packed_weight.h"
#include "shoal/core/layout/tensor_spec.h"
#include "shoal/nn/adapter_map.h"

// Packing copies a model's weights into the layout, and perhaps the quantized codes, that generation reads.
namespace shoal::nn {

// The widths of a matrix, or of each matrix in a stack, whether or not it is stored transposed.
inline int64_t input_width(const layout::TensorSpec& spec) {
  return spec.shape.end()[spec.transposed ? -2 : -1];
}
inline int64_t output_width(const layout::TensorSpec& spec) {
  return spec.shape.end()[spec.transposed ? -1 : -2];
}

// The row count of a tensor as its file stores it, with all dimensions but the last flattened.
inline int64_t stored_rows(const layout::TensorSpec& spec) { return spec.elements() / spec.shape.back(); }

inline layout::Range elements_of_rows(const layout::TensorSpec& spec, layout::Range rows) {
  return {rows.begin * spec.shape.back(), rows.end * spec.shape.back()};
}

// Divides some of those rows into chunks that are small enough to read at once.
std::vector<layout::Range> row_chunks(const layout::TensorSpec& spec, layout::Range rows);

// How a model's weights are packed.
struct PackedFormat {
  DType dtype;
  std::optional<Quantization> quantization;  // Replaces the dtype for most matrices.
  bool rounds_inputs = false;                // As in ops::WeightFormat.

  bool operator==(const PackedFormat&) const = default;
};

// The format of a model that samples for its own training, unless its base is quantized. Rounding the inputs
// of bf16 weights is what training in bf16 does anyway.
inline PackedFormat sampling_format(DType dtype) { return {.dtype = dtype, .rounds_inputs = true}; }

// The format of one tensor of such a model. It does not depend on how the tensor is split among ranks.
ops::WeightFormat format_for(const layout::TensorSpec& spec, const PackedFormat& format);
int64_t packed_bytes(const layout::TensorSpec& spec, const PackedFormat& format);

// Returns some stored_rows of a tensor.
using RowReader = std::function<at::Tensor(const layout::TensorSpec&, layout::Range rows)>;

// For a shard that is cut along its inputs, returns the wider shard that ends between groups of the format.
// Quantizing that gives the codes of the unsplit matrix. Any other shard is returned as it is.
layout::TensorSpec in_whole_groups(const layout::TensorSpec& spec, const ops::WeightFormat& format);

// Returns some stored_rows of an unsplit matrix or stack as a quantized format holds them, in fp32.
at::Tensor read_rounded_rows(const layout::TensorSpec& spec, layout::Range rows,
                             const ops::WeightFormat& format, const RowReader& read_rows);

// The source of the values to pack: a model's files, or the parameters of a model in training.
struct Packing {
  PackedFormat format;

  // Returns some stored rows of this rank's shard of a tensor, as [rows, width].
  RowReader read_rows;

  // Returns the format's dtype, or fp32 if that dtype would round away an adapter's change to the tensor.
  std::function<DType(const layout::TensorSpec&)> dtype_of;

  // Returns an adapter's update to a linear layer, if it has one. The index chooses a matrix of a stack.
  // read_rows includes no such update, except in an embedding or head.
  std::function<std::optional<ops::LoraUpdate>(const layout::TensorSpec&, int64_t index, AdapterId)>
      read_update;
  int64_t adapters;  // The ids run from 0 to this, exclusive.

  // Whether to try PackedWeight::compress, which takes too long for weights that are packed at every step.
  bool compresses = false;

  // Whether read_rows can read past this rank's shard, as it can in files.
  bool reads_any_shard = false;

  // Copies a matrix, or matrix number `index` of a stack, to the rows of `packed` from `first` on.
  void fill(ops::PackedWeight& packed, int64_t first, const layout::TensorSpec& spec, int64_t index) const;
};

}  // namespace shoal::nn
