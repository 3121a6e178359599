#include "shoal/training/zero/param_shard.h"

#include <algorithm>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/error.h"

namespace shoal::zero {

ParamShard::ParamShard(ops::Parameter& parameter, FlatBuffer& buffer, size_t index_in_buffer,
                       StateSpec state_spec, OffloadAllocator& allocator)
    : parameter_(&parameter),
      buffer_(&buffer),
      index_(index_in_buffer),
      range_(buffer.range(index_)),
      state_spec_(std::move(state_spec)) {
  const auto zeros = [&] { return allocator.allocate_state(state_spec_.tier, range_.size()); };
  if (state_spec_.master) master_ = zeros();
  std::generate_n(std::back_inserter(state_), state_names().size(), zeros);
  if (state_spec_.speculative) std::generate_n(std::back_inserter(speculative_), 1 + rule_states(), zeros);
}

std::optional<ModelState> ParamShard::find_state(std::string_view name) const {
  const auto found = std::ranges::find(state_names(), name);
  if (found == state_names().end()) return std::nullopt;
  return optimizer_state(found - state_names().begin());
}

DType ParamShard::dtype(ModelState state) const {
  return state.kind == ModelState::Kind::Weight ? key().dtype : DType::Fp32;
}

OffloadBuffer& ParamShard::buffer(ModelState state) const {
  if (state.kind == ModelState::Kind::Gradient) return buffer_->entry(index_).gradient;
  if (state.kind == ModelState::Kind::Optimizer) return state_.at(state.index);
  return state.kind == ModelState::Kind::Master && has_master() ? master_ : buffer_->entry(index_).weight;
}

at::Device ParamShard::update_device() const {
  return state_spec_.tier == Tier::Device ? accelerator::device() : at::Device(at::kCPU);
}

int64_t ParamShard::offset_of(layout::Range part) const {
  ensure(range_.overlap(part) == part, "this rank does not hold that part of ", spec().name);
  return part.begin - range_.begin;
}

at::Tensor ParamShard::read(ModelState state, layout::Range part, std::optional<at::Device> device) const {
  const at::TensorOptions options =
      at::device(device.value_or(accelerator::device())).dtype(buffer(state).type());
  if (state.latest && read_latest) return read_latest(part).to(options);
  flush();
  at::Tensor values = at::empty({part.size()}, options);
  for_each_chunk(copy_out(buffer(state), values, offset_of(part)));
  return values;
}

void ParamShard::write(ModelState state, layout::Range part, const at::Tensor& values) const {
  ensure(values.numel() == part.size(), "wrong number of values for ", spec().name);
  flush();
  for_each_chunk(copy_in(buffer(state), values.detach().reshape(-1), offset_of(part)));
}

void ParamShard::assign(layout::Range part, const at::Tensor& values) const {
  write(kWeight, part, values);
  if (has_master()) write(kMaster, part, values);
}

}  // namespace shoal::zero
