#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "shoal/backend/accelerator/side_stream.h"
#include "shoal/backend/ops/autograd.h"
#include "shoal/training/zero/sharded_model.h"

namespace shoal::zero {

// Unshards each unit's weights before forward or backward reaches it, and afterwards reshards them and
// reduces its gradients, as FSDP2's hooks do. The collectives overlap with computation on a side stream,
// which owns the data-parallel communicators until backward ends. Unit 0 is the root, which encloses the
// others.
//
// A forward lasts from the outermost pre_forward to its post_forward. With gradients enabled, it adds a chain
// of marker nodes to the graph (backend/ops/markers.h), which call the backward hooks.
//
// If the policy frees weights, every rank must run the same units in the same order. If it keeps them and
// they are up to date, ranks need only agree on the root's calls, because units are then reduced from last to
// first whether or not they ran.
class ParamCoordinator {
 public:
  ParamCoordinator(ShardedModel& model, bool prefetch);

  // Call these around a unit's computation. They do nothing for a unit that is already in use, as during
  // activation recomputation. The outermost post_forward returns the end of the marker chain, if there is
  // one.
  void pre_forward(size_t unit);
  at::Tensor post_forward(size_t unit);

  // Runs backward for the forward that returned `token`. Alternatively, the caller may ops::tie() the outputs
  // to the token and run backward itself, any number of times.
  void backward(const at::Tensor& token, ops::Tensors outputs, ops::Tensors gradients);

  // After the last micro-batch's backward, every ParamShard holds its reduced gradient.
  void set_last_micro_batch(bool last) { last_micro_batch_ = last; }

  // Allocates a unit's unsharded gradients. Call it only to add gradients before backward reaches the unit.
  void prepare_gradients(size_t unit);

  // Collective. Reduces the gradients that backward left unreduced: those that arrived outside their unit's
  // hooks, or in a micro-batch that was not marked as the last.
  void complete_gradients();

  // Whether the unit's shards hold reduced gradients of this step, and whether that is all of its gradients.
  bool has_gradients(size_t unit) const { return states_[unit].has_sums; }
  bool has_complete_gradients(size_t unit) const { return has_gradients(unit) && !states_[unit].incomplete; }
  void forget_gradients();  // Call this once the optimizer has used or discarded them.

  // Collective. After weights were marked stale, gathers again those that are kept unsharded or are in use.
  void refresh_weights();

  // Skips a unit's all-gathers while the caller has full copies of all its weights, as in GatheredParameters.
  void set_gathered_by_caller(size_t unit, bool gathered) { states_[unit].gathered_by_caller = gathered; }

  // Whether a forward or backward is using any unit.
  bool is_running() const { return std::ranges::any_of(states_, &State::in_use); }

  // Waits for the side stream, after which the caller may use the communicators.
  void wait();

  // Forgets a forward or backward that was interrupted, as by an exception.
  void reset();

  // The time spent waiting for the side stream since the last call.
  double take_waited_seconds() { return std::exchange(waited_seconds_, 0); }

  // Optional hooks. The first runs whenever backward reaches a unit. The second runs on every rank after the
  // root's backward of a last micro-batch, and may use the communicators.
  std::function<void()> before_backward, after_last_backward;

 private:
  struct State {
    std::optional<size_t> successor;  // The unit that ran next last time, which forward prefetches.
    int entries = 0;
    bool in_backward = false;
    bool gathered_by_caller = false;
    bool gradients_prepared = false;
    bool incomplete = false;  // It may have gradients that are not reduced yet.
    bool has_sums = false;

    bool in_use() const { return entries > 0 || in_backward; }
  };

  // What backward needs to know of one call of a unit.
  struct Call {
    size_t unit;
    bool outermost;
    uint64_t nodes_before = 0;
    bool has_backward = false;
    bool earliest = false;  // It is the unit's first call in the forward, and so its last in backward.
    std::optional<size_t> next_in_backward;
    std::vector<bool> entered;  // For the outermost call: which units ran in its forward.
  };

  // The forward in progress.
  struct Forward {
    std::vector<std::shared_ptr<Call>> calls;  // The stack of calls that have not returned.
    at::Tensor token;
    std::vector<bool> entered, has_backward;
    std::optional<size_t> last_entered, last_with_backward;
  };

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
  // During the root's backward, this has an entry for each unit that reduce_in_order has yet to reduce. An
  // entry is true while that unit's backward is still to come.
  std::vector<bool> awaited_;
  std::optional<size_t> reducing_;
  bool last_micro_batch_ = false;
  double waited_seconds_ = 0;
  // Markers refer to this weakly, because a graph may outlive the coordinator.
  std::shared_ptr<ParamCoordinator*> self_ = std::make_shared<ParamCoordinator*>(this);
  accelerator::SideStream stream_;
};

}  // namespace shoal::zero
