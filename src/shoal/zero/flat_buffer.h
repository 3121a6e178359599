#pragma once

#include <string>
#include <vector>

#include "shoal/accelerator/side_stream.h"
#include "shoal/layout/flat_layout.h"
#include "shoal/ops/parameter.h"
#include "shoal/zero/copies.h"
#include "shoal/zero/policy.h"
#include "shoal/zero/releasable.h"

namespace shoal::zero {

// The weights and gradients of some parameters, end to end: this rank's slice always, and the whole when
// needed. The parameters are all trainable or all frozen; frozen ones have no gradients.
class FlatBuffer {
 public:
  // Binds the parameters. Weights start as zeros.
  FlatBuffer(std::string name, std::vector<ops::Parameter*> parameters, const Policy& policy, Groups groups);

  // The elements of its share of a parameter that any rank of the world stores.
  layout::Range piece_of(size_t parameter, int rank) const;
  bool trainable() const { return parameters_.front()->trainable(); }

  // Part of this rank's piece of a parameter. A gradient's is valid from the last reduction to the next
  // backward.
  at::Tensor weight_part(size_t parameter, layout::Range range) const;
  at::Tensor gradient_part(size_t parameter, layout::Range range) const;

  // The slice has changed, on every rank, so the whole weights must be gathered before their next use.
  void mark_stale() { weights_fresh_ = false; }

  // Each does nothing if its work is done or under way, or if the policy keeps what it would free.
  void start_gather(accelerator::SideStream& stream);
  void finish_gather();
  void release_weights();

  // Makes the parameters' gradient sinks ready.
  void open_gradients();

  // Sums the whole gradients over the ranks into the slice, unless the policy lets that wait for the last
  // micro-batch. The sum over the tensor-parallel ranks comes first, on the calling thread, which owns their
  // group.
  void start_reduce(accelerator::SideStream& stream, bool last_micro_batch);
  void finish_reduce();

  // Ends a step: the next gradients start from zero.
  void discard_gradients();

 private:
  const layout::FlatLayout& layout() const { return layouts_[groups_.tensor->rank()]; }
  at::Tensor own_slice(const at::Tensor& whole) const;
  at::Tensor part_of(const at::Tensor& slice, size_t parameter, layout::Range range) const;

  std::string name_;
  std::vector<ops::Parameter*> parameters_;
  Policy policy_;
  Groups groups_;
  std::vector<layout::FlatLayout> layouts_;  // By tensor-parallel rank, since shares differ in size.

  // Where the policy keeps the whole, the slice is a view of it.
  Releasable weights_;
  at::Tensor weight_slice_;
  bool weights_fresh_ = false;
  accelerator::SideStream::Event gathered_;

  Releasable gradients_;
  at::Tensor gradient_slice_;
  CopiedGradients copies_;
  bool whole_has_sums_ = false;
  bool slice_has_sums_ = false;
  accelerator::SideStream::Event reduced_;
};

}  // namespace shoal::zero
