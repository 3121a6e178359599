#pragma once

#include <string>
#include <vector>

#include "shoal/backend/accelerator/side_stream.h"
#include "shoal/backend/ops/parameter.h"
#include "shoal/core/layout/flat_layout.h"
#include "shoal/parallel/groups/process_groups.h"
#include "shoal/training/zero/duplicated_gradients.h"
#include "shoal/training/zero/freeable_tensor.h"
#include "shoal/training/zero/offload_allocator.h"

namespace shoal::zero {

// The weights and gradients of some parameters, end to end: this rank's slice always, and the whole when
// needed. The parameters are all trainable or all frozen; frozen ones have no gradients.
class FlatBuffer {
 public:
  // Told of this rank's part of a parameter's gradient whenever it has been summed, on the thread and the
  // stream that summed it. `sum` is on the device, and lasts only for the call.
  using GradientHook = std::function<void(const at::Tensor& sum, bool last_micro_batch)>;

  // What this rank stores of one parameter. The gradient is valid from the last reduction to the next
  // backward.
  struct Entry {
    OffloadBuffer weight, gradient;
    GradientHook hook;
  };

  // Binds the parameters. Weights start as zeros.
  FlatBuffer(std::string name, std::vector<ops::Parameter*> parameters, const BufferKey& key,
             const Policy& policy, const parallel::ProcessGroups& groups, OffloadAllocator& allocator,
             Tier state_tier);

  // The elements of its share of a parameter that any rank of the world stores.
  layout::Range range_on(size_t parameter, int rank) const;
  layout::Range range(size_t parameter) const {
    return layout().range_in_shard(parameter, shard_group_->rank());
  }
  bool is_sharded() const { return shard_group_->size() > 1; }

  const BufferKey& key() const { return key_; }
  bool trainable() const { return key_.trainable; }
  bool keeps_gradients() const { return policy_.keep_gradients; }
  bool keeps_weights() const { return policy_.keep_weights; }

  Entry& entry(size_t parameter) { return entries_[parameter]; }

  // The slice has changed, on every rank, so the whole weights must be gathered before their next use.
  void mark_stale() { weights_fresh_ = false; }

  // Each does nothing if its work is done or under way, or if the policy keeps what it would free.
  void start_unshard(accelerator::SideStream& stream);
  void finish_unshard();
  void reshard();

  // Makes the parameters' gradient sinks ready. That may follow a "last" micro-batch too, and adds to it.
  void prepare_gradients();

  // Sums the whole gradients over the ranks into the slice, unless the policy lets that wait for the last
  // micro-batch. The sum over the tensor-parallel ranks comes first, on the calling thread, which owns their
  // group.
  void start_reduce(accelerator::SideStream& stream, bool last_micro_batch);
  void finish_reduce();

  // Applies `change` to each array that holds some of the sums of a parameter's gradient, reduced or not.
  // Nothing may be under way.
  void change_gradient(size_t parameter, const std::function<void(const at::Tensor&)>& change);

  // Ends a step: the next gradients start from zero.
  void discard_gradients();

 private:
  const layout::FlatLayout& layout() const { return layouts_[split_group_->rank()]; }
  at::Tensor own_shard(const at::Tensor& unsharded) const;
  at::Tensor view_in_shard(const at::Tensor& shard, size_t parameter) const;
  void gather();
  void reduce(bool adding, bool last_micro_batch);

  std::string name_;
  std::vector<ops::Parameter*> parameters_;
  BufferKey key_;
  Policy policy_;
  std::shared_ptr<comm::Communicator> split_group_, shard_group_, replica_group_;
  std::vector<layout::FlatLayout> layouts_;  // By tensor-parallel rank, since shares differ in size.

  std::vector<Entry> entries_;

  // Where the policy keeps the whole, the slice is a view of it. Where the parts rest apart, there is none.
  FreeableTensor weights_;
  at::Tensor weight_shard_;
  bool weights_fresh_ = false;
  accelerator::SideStream::Event gathered_;

  FreeableTensor gradients_;
  at::Tensor gradient_shard_;
  at::Tensor earlier_sums_;  // The sums so far, while the whole that held them takes new gradients.
  DuplicatedGradients duplicates_;
  bool unsharded_has_sums_ = false;
  bool shard_has_sums_ = false;
  accelerator::SideStream::Event reduced_;
};

}  // namespace shoal::zero
