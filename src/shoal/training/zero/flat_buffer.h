#pragma once

#include <string>
#include <vector>

#include "shoal/backend/accelerator/side_stream.h"
#include "shoal/backend/ops/parameter.h"
#include "shoal/core/layout/flat_layout.h"
#include "shoal/parallel/groups/process_groups.h"
#include "shoal/training/zero/freeable_tensor.h"
#include "shoal/training/zero/offload_allocator.h"

namespace shoal::zero {

// Sums the gradients of elements that several tensor-parallel ranks hold, such as a norm's weight or a
// duplicated KV head. Backward leaves only a partial gradient on each of them (see nn::TensorGroup).
class DuplicatedGradients {
 public:
  // Every rank of the group adds the same parameters in the same order. `gradient` has the spec's shape.
  void add(const layout::TensorSpec& spec, const at::Tensor& gradient);

  // Replaces each partial gradient with the sum, using one all-reduce.
  void sum(comm::Communicator& group, std::string_view what) const;

 private:
  struct Held {
    at::Tensor gradient;
    int64_t offset;  // In the all-reduced tensor. A rank contributes zeros for what it does not hold.
  };

  std::vector<Held> held_;
  int64_t elements_ = 0;
};

// The weights and fp32 gradients of parameters that have the same BufferKey, concatenated as in FSDP's
// FlatParameter. This rank always stores its shard of both. The unsharded tensors, of which the parameters
// are views, are allocated only when needed, unless the policy keeps them.
class FlatBuffer {
 public:
  // Called with this rank's shard of a parameter's gradient after each reduction, on the thread and stream
  // that reduced it. `sum` is on the device, and is valid only during the call.
  using GradientHook = std::function<void(const at::Tensor& sum, bool last_micro_batch)>;

  // This rank's shard of one parameter. The gradient is valid from the last reduction until the next
  // backward.
  struct Entry {
    OffloadBuffer weight, gradient;
    GradientHook hook;
  };

  // Collective. Points the parameters at this buffer, with zero weights. `policy` is the one for `key`.
  FlatBuffer(std::string name, std::vector<ops::Parameter*> parameters, const BufferKey& key,
             const Policy& policy, const parallel::ProcessGroups& groups, OffloadAllocator& allocator,
             Tier state_tier);

  // The flat range of a parameter that a rank stores, within that rank's share of it. `range` is this rank's.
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

  // Call this on every rank after changing the shards, so that the next unshard gathers them again.
  void mark_stale() { weights_fresh_ = false; }

  // All-gather the weights, and free them again. Each does nothing if its work is done or in flight, or if
  // the policy keeps what it would free.
  void start_unshard(accelerator::SideStream& stream);
  void finish_unshard();
  void reshard();

  // Allocates and zeroes the unsharded gradients, unless they are already accumulating. Gradients that arrive
  // after the last micro-batch are added to those already reduced.
  void prepare_gradients();

  // Reduce-scatters the gradients over the shards, then all-reduces them over the replicas. If the policy
  // keeps gradients, only the last micro-batch does so. Duplicated elements are summed first, on the calling
  // thread, because forward and backward use the tensor-parallel group on that thread too.
  void start_reduce(accelerator::SideStream& stream, bool last_micro_batch);
  void finish_reduce();

  // Applies `change` to a parameter's gradient so far: to both its reduced and its unreduced part. No
  // reduction may be in flight.
  void change_gradient(size_t parameter, const std::function<void(const at::Tensor&)>& change);

  // Makes the next gradients start from zero.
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
  std::vector<layout::FlatLayout> layouts_;  // One for each rank of `split_group_`, as their shares differ.

  std::vector<Entry> entries_;

  // If weights stay unsharded, `weight_shard_` is a view of `weights_`. If they are offloaded, it is
  // undefined. The same holds for the gradients.
  FreeableTensor weights_;
  at::Tensor weight_shard_;
  bool weights_fresh_ = false;
  accelerator::SideStream::Event gathered_;

  FreeableTensor gradients_;
  at::Tensor gradient_shard_;
  at::Tensor earlier_sums_;  // A copy of the reduced shard, while `gradients_` is reused for late gradients.
  DuplicatedGradients duplicates_;
  bool unsharded_has_sums_ = false;
  bool shard_has_sums_ = false;
  accelerator::SideStream::Event reduced_;
};

}  // namespace shoal::zero
