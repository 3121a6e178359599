#include "shoal/zero/flat_buffer.h"

#include "shoal/accelerator/device.h"
#include "shoal/layout/shares.h"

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

}  // namespace

FlatBuffer::FlatBuffer(std::string name, std::vector<ops::Parameter*> parameters, const Policy& policy,
                       Groups groups)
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
  const auto make_slice = [&](Releasable& whole, bool kept) {
    if (kept) return own_slice(whole.tensor()).zero_();
    whole.release();
    return at::zeros({layout().slice_size()}, whole.tensor().options());
  };
  weight_slice_ = make_slice(weights_, policy.keep_weights);
  if (trainable()) gradient_slice_ = make_slice(gradients_, policy.keep_gradients);
}

layout::Range FlatBuffer::piece_of(size_t parameter, int rank) const {
  return layouts_[policy_.mesh.tensor_rank_of(rank)].piece(parameter, policy_.mesh.shard_of(rank));
}

at::Tensor FlatBuffer::own_slice(const at::Tensor& whole) const {
  return whole.narrow(0, groups_.shards->rank() * layout().slice_size(), layout().slice_size());
}

at::Tensor FlatBuffer::part_of(const at::Tensor& slice, size_t parameter, layout::Range range) const {
  const int64_t slice_begin = groups_.shards->rank() * layout().slice_size();
  return slice.narrow(0, layout().offset(parameter) + range.begin - slice_begin, range.size());
}

at::Tensor FlatBuffer::weight_part(size_t parameter, layout::Range range) const {
  return part_of(weight_slice_, parameter, range);
}

at::Tensor FlatBuffer::gradient_part(size_t parameter, layout::Range range) const {
  return part_of(gradient_slice_, parameter, range);
}

void FlatBuffer::start_gather(accelerator::SideStream& stream) {
  if (std::exchange(weights_fresh_, true)) return;
  weights_.allocate();
  gathered_ = stream.submit(
      [this] { groups_.shards->all_gather(weights_.tensor(), weight_slice_, "weights of " + name_); });
}

void FlatBuffer::finish_gather() {
  if (gathered_.valid()) gathered_.get();
}

void FlatBuffer::release_weights() {
  finish_gather();
  if (policy_.keep_weights) return;
  weights_.release();
  weights_fresh_ = false;
}

void FlatBuffer::open_gradients() {
  if (!trainable()) return;
  finish_reduce();
  if (std::exchange(whole_has_sums_, true)) return;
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
    const std::string what = "gradients of " + name_;
    const at::Tensor sum = adding ? own_slice(gradients_.tensor()) : gradient_slice_;
    groups_.shards->reduce_scatter(sum, gradients_.tensor(), what);
    if (adding) gradient_slice_.add_(sum);
    if (last_micro_batch) groups_.replicas->all_reduce(gradient_slice_, comm::Reduction::Sum, what);
  });
}

void FlatBuffer::finish_reduce() {
  if (!reduced_.valid()) return;
  reduced_.get();
  if (!policy_.keep_gradients) gradients_.release();
}

void FlatBuffer::discard_gradients() { whole_has_sums_ = slice_has_sums_ = false; }

}  // namespace shoal::zero
