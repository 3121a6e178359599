#include "shoal/zero/piece.h"

#include "shoal/accelerator/device.h"
#include "shoal/base/error.h"

namespace shoal::zero {

Piece::Piece(ops::Parameter& parameter, FlatBuffer& buffer, size_t index_in_buffer, int rank,
             std::vector<std::string> state_names)
    : parameter_(&parameter),
      buffer_(&buffer),
      index_(index_in_buffer),
      range_(range_on(rank)),
      state_names_(std::move(state_names)) {
  const auto zeros = [&] { return at::zeros({range_.size()}, accelerator::options(DType::Fp32)); };
  if (parameter.trainable() && dtype(kWeight) != DType::Fp32) master_ = zeros();
  for (size_t i = 0; i < state_names_.size(); ++i) state_.push_back(zeros());
}

DType Piece::dtype(Field field) const {
  return field.kind == Field::Kind::Weight ? accelerator::dtype_of(parameter_->value()) : DType::Fp32;
}

at::Tensor Piece::acquire(Field field, layout::Range part) const {
  ensure(range_.overlap(part) == part, "this rank does not hold that part of ", spec().name);
  if (field.kind == Field::Kind::Gradient) return buffer_->gradient_part(index_, part);
  if (field.kind == Field::Kind::State) {
    return state_.at(field.state).narrow(0, part.begin - range_.begin, part.size());
  }
  if (field.kind == Field::Kind::Master && master_.defined()) {
    return master_.narrow(0, part.begin - range_.begin, part.size());
  }
  return buffer_->weight_part(index_, part);
}

void Piece::assign(layout::Range part, const at::Tensor& values) const {
  acquire(kWeight, part).copy_(values);
  if (master_.defined()) acquire(kMaster, part).copy_(values);
}

}  // namespace shoal::zero
