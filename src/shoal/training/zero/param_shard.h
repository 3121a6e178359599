#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/training/zero/flat_buffer.h"

namespace shoal::zero {

// One of the values that exist for each element of a parameter.
struct Field {
  enum class Kind { Weight, Master, Gradient, State };
  Kind kind;
  size_t state = 0;       // Which of the optimizer's.
  bool complete = false;  // Whether reading includes the updates that ZenFlow has yet to apply.
};

inline constexpr Field kWeight{Field::Kind::Weight};  // In the training dtype. All that a frozen one has.
inline constexpr Field kMaster{Field::Kind::Master};  // In fp32 training, the weight itself.
inline constexpr Field kGradient{Field::Kind::Gradient};
constexpr Field state_field(size_t index) { return {Field::Kind::State, index}; }

// What is saved as the model. Reading them changes nothing, so saving does not alter a run.
inline constexpr Field kCompleteWeight{.kind = Field::Kind::Weight, .complete = true};
inline constexpr Field kCompleteMaster{.kind = Field::Kind::Master, .complete = true};

// ZenFlow's states: the gradients that wait for an update, and the masters that its worker computes ahead of
// their use. A checkpoint's model has the complete masters, so the plain ones are saved under the third name.
inline constexpr const char* kGradientSum = "zenflow_sum";
inline constexpr const char* kNextMaster = "zenflow_next";
inline constexpr const char* kTrainingMaster = "zenflow_master";

// The elements of one parameter that this rank stores and updates; possibly none.
class ParamShard {
 public:
  // What a trainable parameter has besides its weight and gradient.
  struct Needs {
    Tier tier = Tier::Device;
    bool master = false;
    std::vector<std::string> state_names;  // The rule's, and then ZenFlow's.
    size_t rule_states = 0;
    bool spares = false;  // A second master and state, for an update that may be taken back.
  };

  ParamShard(ops::Parameter& parameter, FlatBuffer& buffer, size_t index_in_buffer, int rank, Needs needs,
             Tiers& tiers);

  ops::Parameter& parameter() const { return *parameter_; }
  const layout::TensorSpec& spec() const { return parameter_->spec(); }
  const std::vector<std::string>& state_names() const { return needs_.state_names; }
  size_t rule_states() const { return needs_.rule_states; }
  bool has_state(std::string_view name) const;
  bool defers_updates() const { return has_state(kGradientSum); }

  // Ranges are of the flat share that a rank has under tensor parallelism.
  layout::Range range() const { return range_; }
  layout::Range range_on(int rank) const { return buffer_->piece_of(index_, rank); }

  DType dtype(Field field) const;

  // A field's values over part of range(), wherever it rests. What is read is a copy, by default on this
  // rank's device.
  at::Tensor read(Field field, layout::Range part, std::optional<at::Device> device = std::nullopt) const;
  void write(Field field, layout::Range part, const at::Tensor& values) const;

  // Sets the weight and the master.
  void assign(layout::Range part, const at::Tensor& values) const;

  // For the step, which sweeps many pieces at once. A store's elements count from the start of the piece.
  OffloadBuffer& store(Field field) const;
  bool has_master() const { return needs_.master; }
  std::span<OffloadBuffer> spares() const { return spares_; }  // The master's, and then the state's.
  at::Device update_device() const;
  void watch_gradient(FlatBuffer::Watcher watcher) { buffer_->part(index_).watcher = std::move(watcher); }

  bool keeps_weight() const { return buffer_->keeps_weights(); }
  void change_gradient(const std::function<void(const at::Tensor&)>& change) const {
    buffer_->change_gradient(index_, change);
  }

  // Has whoever keeps newer masters or state elsewhere put them into the stores. `read` and `write` do.
  void settle() const {
    if (on_settle) on_settle();
  }

  std::function<void()> on_settle;

  // Set by whoever defers updates: gives part of the masters with those applied, on the host.
  std::function<at::Tensor(layout::Range)> read_complete;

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
  mutable OffloadBuffer master_;
  mutable std::vector<OffloadBuffer> state_, spares_;
};

}  // namespace shoal::zero
