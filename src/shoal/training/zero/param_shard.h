#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/training/zero/flat_buffer.h"

namespace shoal::zero {

// One of the values that exist for each element of a parameter.
struct ModelState {
  enum class Kind { Weight, Master, Gradient, Optimizer };
  Kind kind;
  size_t index = 0;     // Which of the optimizer's.
  bool latest = false;  // Whether reading includes the updates that ZenFlow has yet to apply.
};

inline constexpr ModelState kWeight{
    ModelState::Kind::Weight};  // In the training dtype. All that a frozen one has.
inline constexpr ModelState kMaster{ModelState::Kind::Master};  // In fp32 training, the weight itself.
inline constexpr ModelState kGradient{ModelState::Kind::Gradient};
constexpr ModelState optimizer_state(size_t index) { return {ModelState::Kind::Optimizer, index}; }

// What is saved as the model. Reading them changes nothing, so saving does not alter a run.
inline constexpr ModelState kLatestWeight{.kind = ModelState::Kind::Weight, .latest = true};
inline constexpr ModelState kLatestMaster{.kind = ModelState::Kind::Master, .latest = true};

// ZenFlow's states: the gradients that wait for an update, and the masters that its worker computes ahead of
// their use. A checkpoint's model has the complete masters, so the plain ones are saved under the third name.
inline constexpr const char* kGradientSum = "zenflow_sum";
inline constexpr const char* kNextMaster = "zenflow_next";
inline constexpr const char* kTrainingMaster = "zenflow_master";

// The elements of one parameter that this rank stores and updates; possibly none.
class ParamShard {
 public:
  // What a trainable parameter has besides its weight and gradient.
  struct StateSpec {
    Tier tier = Tier::Device;
    bool master = false;
    std::vector<std::string> state_names;  // The rule's, and then ZenFlow's.
    size_t rule_states = 0;
    bool speculative = false;  // A second master and state, for an update that may be taken back.
  };

  ParamShard(ops::Parameter& parameter, FlatBuffer& buffer, size_t index_in_buffer, StateSpec state_spec,
             OffloadAllocator& allocator);

  ops::Parameter& parameter() const { return *parameter_; }
  const layout::TensorSpec& spec() const { return parameter_->spec(); }
  const std::vector<std::string>& state_names() const { return state_spec_.state_names; }
  size_t rule_states() const { return state_spec_.rule_states; }
  bool has_state(std::string_view name) const;
  bool defers_updates() const { return has_state(kGradientSum); }

  // Ranges are of the flat share that a rank has under tensor parallelism.
  layout::Range range() const { return range_; }
  layout::Range range_on(int rank) const { return buffer_->range_on(index_, rank); }

  const BufferKey& key() const { return buffer_->key(); }
  bool is_sharded() const { return buffer_->is_sharded(); }
  DType dtype(ModelState state) const;

  // A field's values over part of range(), wherever it rests. What is read is a copy, by default on this
  // rank's device.
  at::Tensor read(ModelState state, layout::Range part,
                  std::optional<at::Device> device = std::nullopt) const;
  void write(ModelState state, layout::Range part, const at::Tensor& values) const;

  // Sets the weight and the master.
  void assign(layout::Range part, const at::Tensor& values) const;

  // For the step, which sweeps many pieces at once. A store's elements count from the start of the piece.
  OffloadBuffer& buffer(ModelState state) const;
  bool has_master() const { return state_spec_.master; }
  std::span<OffloadBuffer> speculative_buffers() const {
    return speculative_;
  }  // The master's, and then the state's.
  at::Device update_device() const;
  void set_gradient_hook(FlatBuffer::GradientHook hook) { buffer_->entry(index_).hook = std::move(hook); }

  bool keeps_weight() const { return buffer_->keeps_weights(); }
  void change_gradient(const std::function<void(const at::Tensor&)>& change) const {
    buffer_->change_gradient(index_, change);
  }

  // Has whoever keeps newer masters or state elsewhere put them into the stores. `read` and `write` do.
  void flush() const {
    if (on_flush) on_flush();
  }

  std::function<void()> on_flush;

  // Set by whoever defers updates: gives part of the masters with those applied, on the host.
  std::function<at::Tensor(layout::Range)> read_latest;

  // How many updates the parameter has had; the same on every rank.
  int64_t steps = 0;

 private:
  int64_t offset_of(layout::Range part) const;

  ops::Parameter* parameter_;
  FlatBuffer* buffer_;
  size_t index_;
  layout::Range range_;
  StateSpec state_spec_;
  // Like a tensor, a constant piece still lets its values change.
  mutable OffloadBuffer master_;
  mutable std::vector<OffloadBuffer> state_, speculative_;
};

}  // namespace shoal::zero
