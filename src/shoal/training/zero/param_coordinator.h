#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "shoal/backend/accelerator/side_stream.h"
#include "shoal/backend/ops/autograd.h"
#include "shoal/training/zero/sharded_model.h"

namespace shoal::zero {

// Has each unit's weights and gradients in place while forward and backward pass through it, and gathers and
// reduces on a side stream meanwhile. Unit 0 is the root, which encloses the others.
//
// A pass lasts from entering a unit to leaving it, with all that is entered meanwhile. With gradients on, it
// leaves a chain of markers (backend/ops/markers.h), by which backward tells where it is.
//
// Where the policy releases weights, every rank must enter the same units in the same order. Where it keeps
// them, and they are fresh, only the root's passes must agree: units are reduced from the last to the first,
// whether or not they were entered.
//
// During a pass and its backward, the side stream owns the data-parallel communicators.
class ParamCoordinator {
 public:
  ParamCoordinator(ShardedModel& model, bool prefetch);

  // Called around a unit's computation. They do nothing for a unit that is in use already, as when backward
  // runs part of it again. If leave ends a pass that has a backward, it returns the end of the chain.
  void pre_forward(size_t unit);
  at::Tensor post_forward(size_t unit);

  // Backward from the outputs of the pass that ended with `token`. Instead, the caller may ops::tie() the
  // outputs to the token, and run backward itself any number of times.
  void backward(const at::Tensor& token, ops::Tensors outputs, ops::Tensors gradients);

  // After the backward of a last micro-batch, every piece holds its summed gradient.
  void set_last_micro_batch(bool last) { last_micro_batch_ = last; }

  // Makes a unit's sinks ready. Backward does so as it reaches the unit.
  void prepare_gradients(size_t unit);

  // Collective. Reduces what backward has not: what came outside the unit's part of a pass, or since the
  // last micro-batch that was announced as such.
  void complete_gradients();

  // Whether the unit's pieces hold sums of this step.
  bool has_gradients(size_t unit) const { return states_[unit].has_sums; }
  bool has_complete_gradients(size_t unit) const { return has_gradients(unit) && !states_[unit].incomplete; }
  void forget_gradients();  // Once the stepper has used or discarded them.

  // Collective, after weights were marked stale: gathers those that are kept or in use.
  void refresh_weights();

  // While a unit's parameters all point at whole copies, it is not gathered.
  void set_gathered_by_caller(size_t unit, bool gathered_by_caller) {
    states_[unit].gathered_by_caller = gathered_by_caller;
  }

  // Whether a pass or its backward is using any unit.
  bool is_running() const;

  // Leaves the communicators to the caller.
  void wait();

  // Forgets a pass or a backward that was cut short.
  void reset();

  // The time spent waiting for the side stream since the last call.
  double take_waited_seconds() { return std::exchange(waited_seconds_, 0); }

  // If set, called as backward reaches a unit; and on every rank, with the communicators free, once a last
  // micro-batch's backward has left the root.
  std::function<void()> before_backward, after_last_backward;

 private:
  struct State {
    std::optional<size_t> successor;  // What followed it last time, to prefetch in forward.
    int entries = 0;
    bool in_backward = false;
    bool gathered_by_caller = false;
    bool gradients_prepared = false;
    bool incomplete = false;  // It has been opened since its last complete reduction.
    bool has_sums = false;
  };

  // What backward needs to know of one call of a unit.
  struct Call {
    size_t unit;
    bool outermost;
    uint64_t nodes_before = 0;
    bool has_backward = false;
    bool earliest = false;  // Of the unit's calls in the pass. Its gradients are whole after this one's.
    std::optional<size_t> next_in_backward;
    std::vector<bool> entered;  // For the outermost call: the units that its pass entered.
  };

  // The pass under way.
  struct Forward {
    std::vector<std::shared_ptr<Call>> calls;  // Not yet left.
    at::Tensor token;
    std::vector<bool> entered, has_backward;
    std::optional<size_t> last_entered, last_with_backward;
  };

  bool in_use(size_t unit) const { return states_[unit].entries > 0 || states_[unit].in_backward; }
  void mark(const std::shared_ptr<Call>& call, void (ParamCoordinator::*on_backward)(const Call&));
  void pre_backward(const Call& call);
  void post_backward(const Call& call);
  void reduce_in_order();
  void start_unshard(size_t unit);
  void unshard(size_t unit, std::optional<size_t> next);
  void reshard(size_t unit);
  void reduce(size_t unit, bool last_micro_batch);
  void finish_reduction();
  void finish_backward();

  ShardedModel& model_;
  bool prefetch_;
  std::vector<State> states_;
  Forward forward_;
  // In the root's backward, one for each unit that is yet to be reduced in order: whether to wait for it.
  std::vector<bool> awaited_;
  std::optional<size_t> reducing_;
  bool last_micro_batch_ = false;
  double waited_seconds_ = 0;
  std::shared_ptr<ParamCoordinator*> self_ =
      std::make_shared<ParamCoordinator*>(this);  // Graphs may outlive this object.
  accelerator::SideStream stream_;
};

}  // namespace shoal::zero
