#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "shoal/core/layout/split.h"

namespace shoal::layout {

enum class Role {
  Embedding,  // A row for each token: the input table or the output head.
  Matrix,     // A hidden [outputs, inputs] matrix, or a stack of them: [experts, outputs, inputs].
  Vector,     // A norm's weight or a bias.
};

// The hidden matrices that quantization treats specially.
enum class Use {
  Other,
  QueryKeyValue,
  Down,    // An MLP's or expert's second matrix.
  Router,  // Weighs the experts.
};

// How a parameter starts when no file holds it.
enum class Fill { Normal, Zeros, Ones, UniformByInputs };

// The one description of a parameter, which loading, saving, sharding and the optimizer all read.
struct TensorSpec {
  std::string name;            // As in the model's files.
  std::vector<int64_t> shape;  // Of this rank's share, if it is split.
  Role role = Role::Matrix;
  Fill fill = Fill::Normal;
  bool trainable = true;
  int64_t heads = 1;        // The rows of a query, key or value matrix fall into this many heads.
  bool transposed = false;  // A matrix that is stored as [inputs, outputs].
  Split split;
  Use use = Use::Other;
  size_t group = 0;         // The optimizer's parameter group.
  bool keeps_fp32 = false;  // Its weight stays in fp32 in 16-bit training.
  bool persistent = false;  // Its weight stays whole on every rank at stage 3.

  std::vector<int64_t> whole_shape() const {
    std::vector<int64_t> whole = shape;
    if (split.cuts()) whole[split.axis] = split.extent;
    return whole;
  }

  int64_t elements() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
  }

  int64_t whole_elements() const {
    return split.cuts() ? elements() / shape[split.axis] * split.extent : elements();
  }
};

}  // namespace shoal::layout
