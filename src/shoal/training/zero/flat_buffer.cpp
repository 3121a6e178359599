#include "shoal/training/zero/flat_buffer.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/layout/shares.h"

namespace shoal::zero {
namespace {

std::vector<layout::FlatLayout> lay_out(const std::vector<ops::Parameter*>& parameters,
                                        const layout::Mesh& mesh) {
  std::vector<layout::FlatLayout> layouts;
  for (int rank = 0; rank < mesh.tensor_ranks; ++rank) {
    std::vector<int64_t> sizes;
    sizes.reserve(parameters.size());
    for (const ops::Parameter* parameter : parameters) {
      sizes.push_back(
          layout::share_within(parameter->spec(), rank, {0, parameter->spec().whole_elements()}).size());
    }
    layouts.emplace_back(sizes, mesh.shards);
  }
  return layouts;
}

// Leaves the sum of the two in both.
Visit add_up(OffloadBuffer& store, const at::Tensor& values) {
  return {{{&store, Access::Mode::Change}},
          {0, store.size()},
          values.device(),
          [values](layout::Range chunk, std::span<const at::Tensor> earlier) {
            earlier[0].copy_(values.narrow(0, chunk.begin, chunk.size()).add_(earlier[0]));
          }};
}

}  // namespace

FlatBuffer::FlatBuffer(std::string name, std::vector<ops::Parameter*> parameters, const Policy& policy,
                       Groups groups, Tiers& tiers, Tier state_tier)
    : name_(std::move(name)),
      parameters_(std::move(parameters)),
      policy_(policy),
      groups_(std::move(groups)),
      layouts_(lay_out(parameters_, policy.mesh)),
      weights_(layout().size(), accelerator::options(policy.dtype), "weights of " + name_),
      gradients_(trainable() ? layout().size() : 0, accelerator::options(DType::Fp32),
                 "gradients of " + name_) {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const layout::TensorSpec& spec = parameters_[i]->spec();
    const auto view = [&](const Releasable& whole) {
      return whole.tensor().narrow(0, layout().offset(i), spec.elements()).view(spec.shape);
    };
    parameters_[i]->bind(view(weights_), trainable() ? view(gradients_) : at::Tensor());
    if (trainable() && policy.mesh.tensor_ranks > 1) copies_.add(spec, view(gradients_));
  }
  const auto make_slice = [&](Releasable& whole, bool kept, bool apart) {
    if (!kept) whole.release();
    if (apart) return at::Tensor();
    return kept ? own_slice(whole.tensor()).zero_()
                : at::zeros({layout().slice_size()}, whole.tensor().options());
  };
  weight_slice_ = make_slice(weights_, policy.keep_weights, policy.is_apart(policy.offload.weights.tier));
  if (trainable()) {
    gradient_slice_ = make_slice(gradients_, policy.keep_gradients, policy.gradients_apart(state_tier));
  }
  parts_.resize(parameters_.size());
  for (size_t i = 0; i < parts_.size(); ++i) {
    const int64_t size = piece_of(i, groups_.world->rank()).size();
    parts_[i].weight =
        weight_slice_.defined() ? OffloadBuffer(part_of(weight_slice_, i)) : tiers.for_weights(size);
    if (!trainable()) continue;
    parts_[i].gradient = gradient_slice_.defined() ? OffloadBuffer(part_of(gradient_slice_, i))
                                                   : tiers.for_state(state_tier, size);
  }
}

layout::Range FlatBuffer::piece_of(size_t parameter, int rank) const {
  return layouts_[policy_.mesh.tensor_rank_of(rank)].piece(parameter, policy_.mesh.shard_of(rank));
}

at::Tensor FlatBuffer::own_slice(const at::Tensor& whole) const {
  return whole.narrow(0, groups_.shards->rank() * layout().slice_size(), layout().slice_size());
}

at::Tensor FlatBuffer::part_of(const at::Tensor& slice, size_t parameter) const {
  const layout::Range range = piece_of(parameter, groups_.world->rank());
  const int64_t slice_begin = groups_.shards->rank() * layout().slice_size();
  return slice.narrow(0, range.empty() ? 0 : layout().offset(parameter) + range.begin - slice_begin,
                      range.size());
}

void FlatBuffer::start_unshard(accelerator::SideStream& stream) {
  if (std::exchange(weights_fresh_, true)) return;
  weights_.allocate();
  gathered_ = stream.submit([this] { gather(); });
}

void FlatBuffer::gather() {
  at::Tensor slice = weight_slice_;
  if (!slice.defined()) {
    slice = own_slice(weights_.tensor());
    std::vector<Visit> fetches;
    fetches.reserve(parts_.size());
    for (size_t i = 0; i < parts_.size(); ++i) {
      fetches.push_back(copy_out(parts_[i].weight, part_of(slice, i)));
    }
    for_each_chunk(fetches);
  }
  groups_.shards->all_gather(weights_.tensor(), slice, "weights of " + name_);
}

void FlatBuffer::finish_unshard() {
  if (gathered_.valid()) gathered_.get();
}

void FlatBuffer::reshard() {
  finish_unshard();
  if (policy_.keep_weights) return;
  weights_.release();
  weights_fresh_ = false;
}

void FlatBuffer::open_gradients() {
  if (!trainable()) return;
  finish_reduce();
  if (std::exchange(whole_has_sums_, true)) return;
  if (policy_.keep_gradients && gradient_slice_.defined()) {
    for (Part& part : parts_) part.gradient.begin_change();
    set_aside_ = slice_has_sums_ ? gradient_slice_.clone() : at::Tensor();
  }
  gradients_.allocate();
  gradients_.tensor().zero_();
}

void FlatBuffer::start_reduce(accelerator::SideStream& stream, bool last_micro_batch) {
  if (!whole_has_sums_) return;
  for (ops::Parameter* parameter : parameters_) parameter->collect_foreign_gradient();
  if (policy_.keep_gradients && !last_micro_batch) return;
  whole_has_sums_ = false;
  copies_.sum(*groups_.tensor, "copied gradients of " + name_);
  reduced_ = stream.submit([this, last_micro_batch, adding = std::exchange(slice_has_sums_, true)] {
    reduce(adding, last_micro_batch);
  });
}

void FlatBuffer::reduce(bool adding, bool last_micro_batch) {
  for (Part& part : parts_) part.gradient.begin_change();
  const std::string what = "gradients of " + name_;
  const bool apart = !gradient_slice_.defined();
  at::Tensor sum = adding || apart ? own_slice(gradients_.tensor()) : gradient_slice_;
  groups_.shards->reduce_scatter(sum, gradients_.tensor(), what);
  if (policy_.keep_gradients) groups_.replicas->all_reduce(sum, comm::Reduction::Sum, what);
  if (apart) {
    std::vector<Visit> moves;
    moves.reserve(parts_.size());
    for (size_t i = 0; i < parts_.size(); ++i) {
      moves.push_back(adding ? add_up(parts_[i].gradient, part_of(sum, i))
                             : copy_in(parts_[i].gradient, part_of(sum, i)));
    }
    for_each_chunk(moves);
  } else if (adding) {
    sum = gradient_slice_.add_(policy_.keep_gradients ? set_aside_ : sum);
  }
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (parts_[i].watcher) parts_[i].watcher(part_of(sum, i), last_micro_batch);
  }
}

void FlatBuffer::finish_reduce() {
  if (!reduced_.valid()) return;
  reduced_.get();
  set_aside_.reset();
  if (!policy_.keep_gradients) gradients_.release();
}

void FlatBuffer::change_gradient(size_t parameter, const std::function<void(const at::Tensor&)>& change) {
  if (whole_has_sums_) {
    change(
        gradients_.tensor().narrow(0, layout().offset(parameter), parameters_[parameter]->spec().elements()));
  }
  if (!slice_has_sums_) return;
  if (set_aside_.defined()) return change(part_of(set_aside_, parameter));
  OffloadBuffer& store = parts_[parameter].gradient;
  for_each_chunk(Visit{{{&store, Access::Mode::Change}},
                       {0, store.size()},
                       store.home(),
                       [&](layout::Range /*chunk*/, std::span<const at::Tensor> sums) { change(sums[0]); }});
}

void FlatBuffer::discard_gradients() { whole_has_sums_ = slice_has_sums_ = false; }

}  // namespace shoal::zero
