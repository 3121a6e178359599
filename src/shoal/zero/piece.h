#pragma once

#include <string>
#include <vector>

#include "shoal/zero/flat_buffer.h"

namespace shoal::zero {

// One of the values that exist for each element of a parameter.
struct Field {
  enum class Kind { Weight, Master, Gradient, State };
  Kind kind;
  size_t state = 0;  // Which of the optimizer's.
};

inline constexpr Field kWeight{
    Field::Kind::Weight};  // In the training dtype. A frozen parameter has only this.
inline constexpr Field kMaster{Field::Kind::Master};  // In fp32 training, the weight itself.
inline constexpr Field kGradient{Field::Kind::Gradient};
constexpr Field state_field(size_t index) { return {Field::Kind::State, index}; }

// The elements of one parameter that this rank stores and updates; possibly none.
class Piece {
 public:
  Piece(ops::Parameter& parameter, FlatBuffer& buffer, size_t index_in_buffer, int rank,
        std::vector<std::string> state_names);

  ops::Parameter& parameter() const { return *parameter_; }
  const layout::TensorSpec& spec() const { return parameter_->spec(); }
  const std::vector<std::string>& state_names() const { return state_names_; }

  // Ranges are of the flat share that a rank has under tensor parallelism.
  layout::Range range() const { return range_; }
  layout::Range range_on(int rank) const { return buffer_->piece_of(index_, rank); }

  DType dtype(Field field) const;

  // A field's values over part of range(), to read or write. Every access goes through here, a chunk at a
  // time, so this is the one place that knows where a field rests.
  at::Tensor acquire(Field field, layout::Range part) const;

  // Sets both the master and the weight.
  void assign(layout::Range part, const at::Tensor& values) const;

  // How many updates the parameter has had; the same on every rank.
  int64_t steps = 0;

 private:
  ops::Parameter* parameter_;
  FlatBuffer* buffer_;
  size_t index_;
  layout::Range range_;
  std::vector<std::string> state_names_;
  at::Tensor master_;  // Defined only when it differs from the weight.
  std::vector<at::Tensor> state_;
};

}  // namespace shoal::zero
