#pragma once

#include <functional>

#include "shoal/core/layout/tensor_spec.h"
#include "shoal/nn/lora_update.h"

namespace shoal::nn {

// The whole tensor's spec, from that of a rank's share.
inline layout::TensorSpec unsplit(layout::TensorSpec spec) {
  spec.shape = spec.whole_shape();
  spec.split = {};
  return spec;
}

// The rows of a matrix as its file has them; those of a stack run on from one matrix to the next.
inline int64_t stored_rows(const layout::TensorSpec& spec) { return spec.elements() / spec.shape.back(); }

inline layout::Range elements_of_rows(const layout::TensorSpec& spec, layout::Range rows) {
  return {rows.begin * spec.shape.back(), rows.end * spec.shape.back()};
}

// The pieces in which to read some of those rows.
inline std::vector<layout::Range> row_chunks(const layout::TensorSpec& spec, layout::Range rows) {
  const int64_t step = std::max<int64_t>(1, layout::kChunkElements / spec.shape.back());
  std::vector<layout::Range> chunks;
  for (int64_t row = rows.begin; row < rows.end; row += step) {
    chunks.push_back({row, std::min(rows.end, row + step)});
  }
  return chunks;
}

// How a matrix is stored for generation. That never depends on how it is split.
ops::WeightFormat format_for(const layout::TensorSpec& spec, DType dtype,
                             std::optional<Quantization> quantization);

// The memory that a parameter then takes.
int64_t packed_bytes(const layout::TensorSpec& spec, DType dtype, std::optional<Quantization> quantization);

// Where layers get their weights for generation.
struct Packing {
  DType dtype;  // Of the base model.
  std::optional<Quantization> quantization;
  std::function<at::Tensor(const layout::TensorSpec&, layout::Range rows)> read_rows;

  // That dtype, or fp32 for a tensor whose changes by the adapter it would round away.
  std::function<DType(const layout::TensorSpec&)> dtype_of;

  // Of a linear layer's weight, whose rows come without it.
  std::function<std::optional<LoraUpdate>(const layout::TensorSpec&)> read_update;

  // The one format for matrices that are stored together.
  ops::WeightFormat format(const std::vector<const layout::TensorSpec*>& matrices) const;

  // The outputs of these matrices, one after another.
  ops::PackedWeight pack(const std::vector<const layout::TensorSpec*>& matrices) const;

  // Puts a matrix, or one `slab` of a stack, at the rows from `first` on. Returns the row after them.
  int64_t fill(ops::PackedWeight& packed, int64_t first, const layout::TensorSpec& spec,
               int64_t slab = 0) const;
};

}  // namespace shoal::nn
