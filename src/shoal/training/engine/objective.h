#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shoal/backend/ops/autograd.h"

namespace shoal::engine {

// One forward and backward pass on one rank. The engine calls forward() and then loss() with the model's root
// unit gathered, and destroys the object after backward.
class MicroBatch {
 public:
  struct Loss {
    at::Tensor sum;                   // One detached value, neither scaled nor normalized.
    ops::Tensors outputs, gradients;  // Where backward starts: the gradients of `gradient_scale` x sum.
  };

  virtual ~MicroBatch() = default;

  // The input tokens, which only the throughput figures use.
  virtual int64_t tokens() const = 0;

  // How many terms the loss sums, such as supervised tokens or preference pairs. A step's loss is divided by
  // the total over all micro-batches and ranks, so a term's weight does not depend on the layout.
  virtual int64_t count() const = 0;

  virtual void forward() = 0;

  // Evaluation passes no scale, and reads only the sum.
  virtual Loss loss(std::optional<float> gradient_scale) = 0;
};

using MicroBatches = std::vector<std::unique_ptr<MicroBatch>>;

// What training minimizes. training/objectives has the implementations.
class Objective {
 public:
  virtual ~Objective() = default;

  // Turns the dataset rows of a whole step into this rank's micro-batches; see TrainEngine::split_rows. Every
  // rank must return the same number of them. It runs before any backward, so it may use the model and
  // collectives.
  virtual MicroBatches prepare(std::span<const int64_t> rows, bool training) = 0;
};

}  // namespace shoal::engine
