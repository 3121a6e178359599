#pragma once

#include <optional>
#include <vector>

#include "shoal/accelerator/side_stream.h"
#include "shoal/ops/autograd.h"
#include "shoal/zero/sharded_model.h"

namespace shoal::zero {

// Has each unit's weights and gradients in place while forward and backward pass through it, and gathers and
// reduces on a side stream meanwhile. Every rank enters the same units in the same order.
//
// A pass starts when the outermost unit is entered. It ends when that unit is left with gradients off, or
// else with backward(). The outermost unit stays whole throughout, with its gradient sinks open. During a
// pass the side stream owns the data-parallel communicators; between passes it is idle.
class Passes {
 public:
  Passes(ShardedModel& model, bool prefetch);

  // Called around a unit's computation, which must use what enter returns and hand its results to leave.
  ops::Tensors enter(size_t unit, ops::Tensors inputs);
  ops::Tensors leave(size_t unit, ops::Tensors outputs);

  // From the outermost unit's outputs. After the last micro-batch, every piece holds its summed gradient.
  void backward(ops::Tensors outputs, ops::Tensors gradients, bool last_micro_batch);

  // The time spent waiting for the side stream since the last call.
  double take_waited_seconds() { return std::exchange(waited_seconds_, 0); }

 private:
  struct Entered {
    size_t unit;
    bool has_backward;
  };

  void gather(size_t unit, std::optional<size_t> next);
  void begin_backward(size_t unit);
  void end_backward(size_t unit);
  void release(size_t unit);
  void finish_reductions();
  void end_pass();
  ops::Tensors mark_boundary(ops::Tensors tensors, std::function<void()> on_backward);

  ShardedModel& model_;
  bool prefetch_;
  std::vector<Entered> entered_;
  std::vector<std::optional<size_t>>
      successors_;  // What followed each unit last time, to prefetch in forward.
  std::optional<size_t> last_entered_;
  std::vector<size_t> awaiting_backward_;  // Backward takes them from the end.
  std::optional<size_t> reducing_;
  // Threaded through every boundary, so that backward visits them all, in reverse, whichever inputs need
  // gradients.
  at::Tensor chain_;
  bool last_micro_batch_ = false;
  double waited_seconds_ = 0;
  accelerator::SideStream stream_;
};

}  // namespace shoal::zero
