#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/training/zero/flat_buffer.h"

namespace shoal::zero {

// Names one of a parameter's tensors, which the ZeRO paper calls model states.
struct ModelState {
  enum class Kind { Weight, Master, Gradient, Optimizer };
  Kind kind;
  size_t index = 0;     // For Optimizer, an index into ParamShard::state_names().
  bool latest = false;  // Reading includes the updates that ZenFlow has not applied yet.
};

// The weight is in the compute dtype, and is all that a frozen parameter has. The others are fp32. If there
// is no separate master weight, kMaster names the weight.
inline constexpr ModelState kWeight{ModelState::Kind::Weight};
inline constexpr ModelState kMaster{ModelState::Kind::Master};
inline constexpr ModelState kGradient{ModelState::Kind::Gradient};
constexpr ModelState optimizer_state(size_t index) { return {ModelState::Kind::Optimizer, index}; }

// These are what is saved as the model. Reading them has no side effect, so saving does not alter a run.
inline constexpr ModelState kLatestWeight{.kind = ModelState::Kind::Weight, .latest = true};
inline constexpr ModelState kLatestMaster{.kind = ModelState::Kind::Master, .latest = true};

// Names in checkpoints for ZenFlow's accumulated gradient, for the master weights that its worker computes in
// advance, and for the master weights without pending updates, from which training continues.
inline constexpr const char* kGradientSum = "zenflow_sum";
inline constexpr const char* kNextMaster = "zenflow_next";
inline constexpr const char* kTrainingMaster = "zenflow_master";

// The part of one parameter that this rank stores and updates, with its optimizer state. It may be empty.
class ParamShard {
 public:
  // What a trainable parameter stores besides its weight and gradient.
  struct StateSpec {
    Tier tier = Tier::Device;
    bool master = false;
    // The first `rule_states` are the optimizer's, and the rest ZenFlow's.
    std::vector<std::string> state_names;
    size_t rule_states = 0;
    bool speculative = false;  // SuperOffload needs a second master weight and optimizer state.
  };

  ParamShard(ops::Parameter& parameter, FlatBuffer& buffer, size_t index_in_buffer, StateSpec state_spec,
             OffloadAllocator& allocator);

  ops::Parameter& parameter() const { return *parameter_; }
  const layout::TensorSpec& spec() const { return parameter_->spec(); }
  const std::vector<std::string>& state_names() const { return state_spec_.state_names; }
  size_t rule_states() const { return state_spec_.rule_states; }
  std::optional<ModelState> find_state(std::string_view name) const;
  bool defers_updates() const { return find_state(kGradientSum).has_value(); }

  // The flat range that a rank stores, within its share of the parameter (see layout::Split).
  layout::Range range() const { return range_; }
  layout::Range range_on(int rank) const { return buffer_->range_on(index_, rank); }

  const BufferKey& key() const { return buffer_->key(); }
  bool is_sharded() const { return buffer_->is_sharded(); }
  DType dtype(ModelState state) const;

  // Copy `part` of range() out of or into any tier. By default, the result of `read` is on this rank's
  // device.
  at::Tensor read(ModelState state, layout::Range part,
                  std::optional<at::Device> device = std::nullopt) const;
  void write(ModelState state, layout::Range part, const at::Tensor& values) const;

  // Sets both the weight and the master weight.
  void assign(layout::Range part, const at::Tensor& values) const;

  // Direct access, for operations on many shards at once. A buffer's element 0 is the start of range().
  OffloadBuffer& buffer(ModelState state) const;
  bool has_master() const { return state_spec_.master; }
  // The second master weight, followed by the second copy of each optimizer state.
  std::span<OffloadBuffer> speculative_buffers() const { return speculative_; }
  at::Device update_device() const;
  void set_gradient_hook(FlatBuffer::GradientHook hook) { buffer_->entry(index_).hook = std::move(hook); }

  bool keeps_weight() const { return buffer_->keeps_weights(); }
  void change_gradient(const std::function<void(const at::Tensor&)>& change) const {
    buffer_->change_gradient(index_, change);
  }

  // ZenFlow keeps newer values of some elements on the device, and sets `on_flush` to write them back. Flush
  // before using buffer(); `read` and `write` do so themselves.
  void flush() const {
    if (on_flush) on_flush();
  }

  std::function<void()> on_flush;

  // Set by ZenFlow. Returns part of the master weights with its pending updates applied, on the host.
  std::function<at::Tensor(layout::Range)> read_latest;

  // The number of updates so far, for bias correction. It is the same on every rank.
  int64_t steps = 0;

 private:
  int64_t offset_of(layout::Range part) const;

  ops::Parameter* parameter_;
  FlatBuffer* buffer_;
  size_t index_;
  layout::Range range_;
  StateSpec state_spec_;
  // As with a const tensor, the values of a const shard can still change.
  mutable OffloadBuffer master_;
  mutable std::vector<OffloadBuffer> state_, speculative_;
};

}  // namespace shoal::zero
