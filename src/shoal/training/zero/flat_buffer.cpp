#include "shoal/training/zero/flat_buffer.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/layout/shares.h"

namespace shoal::zero {
namespace {

std::vector<layout::FlatLayout> lay_out(const std::vector<ops::Parameter*>& parameters, int split_ranks,
                                        int shards) {
  std::vector<layout::FlatLayout> layouts;
  for (int rank = 0; rank < split_ranks; ++rank) {
    std::vector<int64_t> sizes;
    sizes.reserve(parameters.size());
    for (const ops::Parameter* parameter : parameters) {
      sizes.push_back(
          layout::share_within(parameter->spec(), rank, {0, parameter->spec().whole_elements()}).size());
    }
    layouts.emplace_back(sizes, shards);
  }
  return layouts;
}

// Adds `values` and the stored gradient, and leaves the sum in both.
ChunkedOp add_up(OffloadBuffer& stored, const at::Tensor& values) {
  return {{{&stored, Access::Mode::ReadWrite}},
          {0, stored.size()},
          values.device(),
          [values](layout::Range chunk, std::span<const at::Tensor> earlier) {
            earlier[0].copy_(values.narrow(0, chunk.begin, chunk.size()).add_(earlier[0]));
          }};
}

}  // namespace

void DuplicatedGradients::add(const layout::TensorSpec& spec, const at::Tensor& gradient) {
  const layout::Split& split = spec.split;
  if (!split.cuts()) {
    held_.push_back({gradient, elements_});
    elements_ += spec.elements();
    return;
  }
  for (const layout::Range& range : layout::copied_ranges(split)) {
    const int64_t begin = layout::count_below(split.own(), range.begin);
    if (layout::count_below(split.own(), range.end) > begin) {
      held_.push_back({gradient.narrow(split.axis, begin, range.size()), elements_});
    }
    elements_ += spec.whole_elements() / split.extent * range.size();
  }
}

void DuplicatedGradients::sum(comm::Communicator& group, std::string_view what) const {
  if (elements_ == 0) return;
  const at::Tensor sums = at::zeros({elements_}, accelerator::options(DType::Fp32));
  const auto view_of = [&](const Held& held) {
    return sums.narrow(0, held.offset, held.gradient.numel()).view_as(held.gradient);
  };
  for (const Held& held : held_) view_of(held).copy_(held.gradient);
  group.all_reduce(sums, comm::Reduction::Sum, what);
  for (const Held& held : held_) held.gradient.copy_(view_of(held));
}

FlatBuffer::FlatBuffer(std::string name, std::vector<ops::Parameter*> parameters, const BufferKey& key,
                       const Policy& policy, const parallel::ProcessGroups& groups,
                       OffloadAllocator& allocator, Tier state_tier)
    : name_(std::move(name)),
      parameters_(std::move(parameters)),
      key_(key),
      policy_(policy),
      split_group_(groups.along(key.split)),
      shard_group_(groups.along(key.sharded)),
      replica_group_(groups.along(key.replicated)),
      layouts_(lay_out(parameters_, split_group_->size(), shard_group_->size())),
      weights_(layout().size(), accelerator::options(key.dtype), "weights of " + name_),
      gradients_(trainable() ? layout().size() : 0, accelerator::options(DType::Fp32),
                 "gradients of " + name_) {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const layout::TensorSpec& spec = parameters_[i]->spec();
    const auto view = [&](const FreeableTensor& unsharded) {
      return unsharded.tensor().narrow(0, layout().offset(i), spec.elements()).view(spec.shape);
    };
    parameters_[i]->bind(view(weights_), trainable() ? view(gradients_) : at::Tensor());
    if (trainable() && split_group_->size() > 1) duplicates_.add(spec, view(gradients_));
  }
  const auto make_shard = [&](FreeableTensor& unsharded, bool kept, bool offloaded) {
    if (!kept) unsharded.free_storage();
    if (offloaded) return at::Tensor();
    return kept ? own_shard(unsharded.tensor()).zero_()
                : at::zeros({layout().shard_size()}, unsharded.tensor().options());
  };
  weight_shard_ = make_shard(weights_, policy.keep_weights, policy.is_offloaded(policy.offload.weights.tier));
  if (trainable()) {
    gradient_shard_ = make_shard(gradients_, policy.keep_gradients, policy.offloads_gradients(state_tier));
  }
  entries_.resize(parameters_.size());
  for (size_t i = 0; i < entries_.size(); ++i) {
    const int64_t size = range(i).size();
    entries_[i].weight = weight_shard_.defined() ? OffloadBuffer(view_in_shard(weight_shard_, i))
                                                 : allocator.allocate_weights(size, key.dtype);
    if (!trainable()) continue;
    entries_[i].gradient = gradient_shard_.defined() ? OffloadBuffer(view_in_shard(gradient_shard_, i))
                                                     : allocator.allocate_state(state_tier, size);
  }
}

layout::Range FlatBuffer::range_on(size_t parameter, int rank) const {
  return layouts_[policy_.mesh.index(rank, key_.split)].range_in_shard(
      parameter, policy_.mesh.index(rank, key_.sharded));
}

at::Tensor FlatBuffer::own_shard(const at::Tensor& unsharded) const {
  return unsharded.narrow(0, shard_group_->rank() * layout().shard_size(), layout().shard_size());
}

at::Tensor FlatBuffer::view_in_shard(const at::Tensor& shard, size_t parameter) const {
  const layout::Range own = range(parameter);
  const int64_t shard_begin = shard_group_->rank() * layout().shard_size();
  return shard.narrow(0, own.empty() ? 0 : layout().offset(parameter) + own.begin - shard_begin, own.size());
}

void FlatBuffer::start_unshard(accelerator::SideStream& stream) {
  if (std::exchange(weights_fresh_, true)) return;
  weights_.alloc_storage();
  gathered_ = stream.submit([this] { gather(); });
}

void FlatBuffer::gather() {
  at::Tensor shard = weight_shard_;
  if (!shard.defined()) {
    shard = own_shard(weights_.tensor());
    std::vector<ChunkedOp> fetches;
    fetches.reserve(entries_.size());
    for (size_t i = 0; i < entries_.size(); ++i) {
      fetches.push_back(copy_out(entries_[i].weight, view_in_shard(shard, i)));
    }
    for_each_chunk(fetches);
  }
  shard_group_->all_gather(weights_.tensor(), shard, "weights of " + name_);
}

void FlatBuffer::finish_unshard() {
  if (gathered_.valid()) gathered_.get();
}

void FlatBuffer::reshard() {
  finish_unshard();
  if (policy_.keep_weights) return;
  weights_.free_storage();
  weights_fresh_ = false;
}

void FlatBuffer::prepare_gradients() {
  if (!trainable()) return;
  finish_reduce();
  if (std::exchange(unsharded_has_sums_, true)) return;
  if (policy_.keep_gradients && gradient_shard_.defined()) {
    for (Entry& entry : entries_) entry.gradient.begin_write();
    earlier_sums_ = shard_has_sums_ ? gradient_shard_.clone() : at::Tensor();
  }
  gradients_.alloc_storage();
  gradients_.tensor().zero_();
}

void FlatBuffer::start_reduce(accelerator::SideStream& stream, bool last_micro_batch) {
  if (!unsharded_has_sums_) return;
  for (ops::Parameter* parameter : parameters_) parameter->collect_foreign_gradient();
  if (policy_.keep_gradients && !last_micro_batch) return;
  unsharded_has_sums_ = false;
  duplicates_.sum(*split_group_, "copied gradients of " + name_);
  reduced_ = stream.submit([this, last_micro_batch, adding = std::exchange(shard_has_sums_, true)] {
    reduce(adding, last_micro_batch);
  });
}

void FlatBuffer::reduce(bool adding, bool last_micro_batch) {
  for (Entry& entry : entries_) entry.gradient.begin_write();
  const std::string what = "gradients of " + name_;
  const bool offloaded = !gradient_shard_.defined();
  at::Tensor sum = adding || offloaded ? own_shard(gradients_.tensor()) : gradient_shard_;
  shard_group_->reduce_scatter(sum, gradients_.tensor(), what);
  replica_group_->all_reduce(sum, comm::Reduction::Sum, what);
  if (offloaded) {
    std::vector<ChunkedOp> moves;
    moves.reserve(entries_.size());
    for (size_t i = 0; i < entries_.size(); ++i) {
      moves.push_back(adding ? add_up(entries_[i].gradient, view_in_shard(sum, i))
                             : copy_in(entries_[i].gradient, view_in_shard(sum, i)));
    }
    for_each_chunk(moves);
  } else if (adding) {
    sum = gradient_shard_.add_(policy_.keep_gradients ? earlier_sums_ : sum);
  }
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].hook) entries_[i].hook(view_in_shard(sum, i), last_micro_batch);
  }
}

void FlatBuffer::finish_reduce() {
  if (!reduced_.valid()) return;
  reduced_.get();
  earlier_sums_.reset();
  if (!policy_.keep_gradients) gradients_.free_storage();
}

void FlatBuffer::change_gradient(size_t parameter, const std::function<void(const at::Tensor&)>& change) {
  if (unsharded_has_sums_) {
    change(
        gradients_.tensor().narrow(0, layout().offset(parameter), parameters_[parameter]->spec().elements()));
  }
  if (!shard_has_sums_) return;
  if (earlier_sums_.defined()) return change(view_in_shard(earlier_sums_, parameter));
  OffloadBuffer& stored = entries_[parameter].gradient;
  for_each_chunk(
      ChunkedOp{{{&stored, Access::Mode::ReadWrite}},
                {0, stored.size()},
                stored.device(),
                [&](layout::Range /*chunk*/, std::span<const at::Tensor> sums) { change(sums[0]); }});
}

void FlatBuffer::discard_gradients() { unsharded_has_sums_ = shard_has_sums_ = false; }

}  // namespace shoal::zero
