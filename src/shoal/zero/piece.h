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

inline constexpr Field kWeight{Field::Kind::Weight};  // In the training dtype. All that a frozen one has.
inline constexpr Field kMaster{Field::Kind::Master};  // In fp32 training, the weight itself.
inline constexpr Field kGradient{Field::Kind::Gradient};
constexpr Field state_field(size_t index) { return {Field::Kind::State, index}; }

// The last state, if the next masters are computed ahead of their use.
inline constexpr const char* kNextMaster = "zenflow_next";

// The elements of one parameter that this rank stores and updates; possibly none.
class Piece {
 public:
  // What a trainable parameter has besides its weight and gradient.
  struct Needs {
    Tier tier = Tier::Device;
    bool master = false;
    std::vector<std::string> state_names;  // The rule's, and then ZenFlow's.
    size_t rule_states = 0;
    bool spares = false;  // A second master and state, for an update that may be taken back.
  };

  Piece(ops::Parameter& parameter, FlatBuffer& buffer, size_t index_in_buffer, int rank, Needs needs,
        Tiers& tiers);

  ops::Parameter& parameter() const { return *parameter_; }
  const layout::TensorSpec& spec() const { return parameter_->spec(); }
  const std::vector<std::string>& state_names() const { return needs_.state_names; }
  size_t rule_states() const { return needs_.rule_states; }

  // Ranges are of the flat share that a rank has under tensor parallelism.
  layout::Range range() const { return range_; }
  layout::Range range_on(int rank) const { return buffer_->piece_of(index_, rank); }

  DType dtype(Field field) const;

  // A field's values over part of range(), wherever it rests. What is read is a copy, on this rank's device.
  at::Tensor read(Field field, layout::Range part) const;
  void write(Field field, layout::Range part, const at::Tensor& values) const;

  // Sets the weight, the master, and any master that waits to replace it.
  void assign(layout::Range part, const at::Tensor& values) const;

  // For the step, which sweeps many pieces at once. A store's elements count from the start of the piece.
  Store& store(Field field) const;
  bool has_master() const { return needs_.master; }
  std::span<Store> spares() const { return spares_; }  // The master's, and then the state's.
  at::Device update_device() const;
  void watch_gradient(FlatBuffer::Watcher watcher) { buffer_->part(index_).watcher = std::move(watcher); }

  // Has whoever keeps newer masters or state elsewhere put them into the stores. `read` and `write` do.
  void settle() const {
    if (on_settle) on_settle();
  }

  std::function<void()> on_settle;

  // How many updates the parameter has had; the same on every rank.
  int64_t steps = 0;

 private:
  int64_t place_of(layout::Range part) const;

  ops::Parameter* parameter_;
  FlatBuffer* buffer_;
  size_t index_;
  layout::Range range_;
  Needs needs_;
  // Like a tensor, a constant piece still lets its values change.
  mutable Store master_;
  mutable std::vector<Store> state_, spares_;
};

}  // namespace shoal::zero
