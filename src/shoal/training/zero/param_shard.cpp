#include "shoal/training/zero/param_shard.h"

#include <algorithm>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/error.h"

namespace shoal::zero {

ParamShard::ParamShard(ops::Parameter& parameter, FlatBuffer& buffer, size_t index_in_buffer, int rank,
                       Needs needs, Tiers& tiers)
    : parameter_(&parameter),
      buffer_(&buffer),
      index_(index_in_buffer),
      range_(range_on(rank)),
      needs_(std::move(needs)) {
  const auto zeros = [&] { return tiers.for_state(needs_.tier, range_.size()); };
  if (needs_.master) master_ = zeros();
  std::generate_n(std::back_inserter(state_), state_names().size(), zeros);
  if (needs_.spares) std::generate_n(std::back_inserter(spares_), 1 + rule_states(), zeros);
}

bool ParamShard::has_state(std::string_view name) const {
  return std::ranges::find(state_names(), name) != state_names().end();
}

DType ParamShard::dtype(Field field) const {
  return field.kind == Field::Kind::Weight ? accelerator::dtype_of(parameter_->value()) : DType::Fp32;
}

OffloadBuffer& ParamShard::store(Field field) const {
  if (field.kind == Field::Kind::Gradient) return buffer_->part(index_).gradient;
  if (field.kind == Field::Kind::State) return state_.at(field.state);
  return field.kind == Field::Kind::Master && has_master() ? master_ : buffer_->part(index_).weight;
}

at::Device ParamShard::update_device() const {
  return needs_.tier == Tier::Device ? accelerator::device() : at::Device(at::kCPU);
}

int64_t ParamShard::place_of(layout::Range part) const {
  ensure(range_.overlap(part) == part, "this rank does not hold that part of ", spec().name);
  return part.begin - range_.begin;
}

at::Tensor ParamShard::read(Field field, layout::Range part, std::optional<at::Device> device) const {
  const at::TensorOptions options =
      at::device(device.value_or(accelerator::device())).dtype(store(field).type());
  if (field.complete && read_complete) return read_complete(part).to(options);
  settle();
  at::Tensor values = at::empty({part.size()}, options);
  for_each_chunk(copy_out(store(field), values, place_of(part)));
  return values;
}

void ParamShard::write(Field field, layout::Range part, const at::Tensor& values) const {
  ensure(values.numel() == part.size(), "wrong number of values for ", spec().name);
  settle();
  for_each_chunk(copy_in(store(field), values.detach().reshape(-1), place_of(part)));
}

void ParamShard::assign(layout::Range part, const at::Tensor& values) const {
  write(kWeight, part, values);
  if (has_master()) write(kMaster, part, values);
}

}  // namespace shoal::zero
