#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "shoal/core/layout/split.h"

namespace shoal::layout {

// What kind of tensor a parameter is. Weight decay, Muon and quantization choose by it.
enum class Role {
  Embedding,    // A row for each token: the input table or the output head.
  Matrix,       // A hidden [outputs, inputs] matrix, or a stack of them: [experts, outputs, inputs].
  Vector,       // A norm's weight or a bias.
  Convolution,  // A depthwise convolution's taps: decayed like a matrix, but otherwise treated as a vector.
};

// The hidden matrices that quantization treats specially.
enum class Use {
  Other,
  QueryKeyValue,
  Down,    // An MLP's or expert's second matrix.
  Router,  // An MoE layer's gate.
  Decay,   // It sets how fast a recurrent state forgets and learns.
};

// How a parameter is initialized when no file holds it.
enum class Fill { Normal, Zeros, Ones, UniformByInputs };

// Describes a parameter without holding its values. Loading, saving, sharding and the optimizer all read it.
struct TensorSpec {
  std::string name;            // The tensor's name in the model's safetensors files.
  std::vector<int64_t> shape;  // The local shape: that of this rank's share, if the tensor is split.
  Role role = Role::Matrix;
  Fill fill = Fill::Normal;
  bool trainable = true;
  int64_t heads = 1;        // The number of attention heads in a query, key or value matrix.
  bool transposed = false;  // The matrix is stored as [inputs, outputs], as in GPT-2.
  Split split;
  Use use = Use::Other;
  size_t group = 0;         // The optimizer's parameter group.
  bool keeps_fp32 = false;  // The weight stays in fp32 in 16-bit training.
  bool persistent = false;  // The weight stays unsharded even at ZeRO stage 3.

  // The shape before any split, which is the shape in a checkpoint.
  std::vector<int64_t> whole_shape() const {
    std::vector<int64_t> whole = shape;
    if (split.cuts()) whole[split.axis] = split.extent;
    return whole;
  }

  int64_t elements() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
  }

  int64_t whole_elements() const {
    const std::vector<int64_t> whole = whole_shape();  // A rank's own share may be empty.
    return std::accumulate(whole.begin(), whole.end(), int64_t{1}, std::multiplies<>());
  }

  TensorSpec unsplit() const {
    TensorSpec whole = *this;
    whole.shape = whole_shape();
    whole.split = {};
    return whole;
  }
};

}  // namespace shoal::layout
