#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "shoal/training/engine/checkpoints.h"
#include "shoal/training/interop/gradients.h"
#include "shoal/training/interop/resident_weight.h"
#include "shoal/training/interop/sharded_tensor.h"

namespace shoal::interop {

// One of the caller's parameters.
struct WrappedParam {
  layout::TensorSpec spec;
  at::Tensor tensor;  // A leaf. Its values are the same on all data-parallel ranks.
  size_t unit = 0;
  std::shared_ptr<ShardedTensor> sharded;  // If set, as after zero.Init, it has the values instead.
};

// Puts a model whose tensors belong to the caller, such as a torch.nn.Module, under a TrainEngine. The
// tensors keep their identity and shape, but their data moves into the engine's buffers. Unlike Shoal's own
// decoder, such a model may use any of its parameters at any time, and its owner may edit weights and
// gradients. This class follows those uses and edits, which takes collectives that `shoal train` does not
// need.
//
// The caller enters and leaves units through coordinator(), runs backward on its scaled loss, and calls
// update(). Methods that read or change values are collective. An index is a position in `params`.
class WrappedModel {
 public:
  WrappedModel(const std::vector<std::string>& unit_names, const std::vector<WrappedParam>& params,
               const config::TrainSettings& settings, optim::Optimizer optimizer,
               const parallel::ProcessGroups& groups, int64_t steps_per_epoch);

  size_t size() const { return states_.size(); }
  const at::Tensor& tensor(size_t index) const { return parameters_.at(index).value(); }
  size_t unit_of(size_t index) const { return model_.unit_of(shard(index)); }
  zero::ParamShard& shard(size_t index) const { return *states_.at(index).shard; }
  bool releases_weights() const { return !model_.policy().keep_weights; }

  engine::TrainEngine& engine() { return engine_; }
  zero::ParamCoordinator& coordinator() { return coordinator_; }
  Gradients& gradients() { return gradients_; }

  // Completes the gradients, and then runs the engine's update.
  void update();
  void discard_gradients();

  // These write back the caller's edits, and then do as the engine's and the optimizer's functions do.
  void save(const fs::path& parent, const std::string& tag, const engine::SaveOptions& options);
  Json load(const fs::path& folder, const engine::LoadOptions& options);
  std::vector<double> load_deepspeed(const fs::path& folder, const engine::LoadOptions& options);
  void show_pending_updates(bool shown);
  void apply_pending_updates();

  // Weights and masters that the next methods give include ZenFlow's pending updates, except those that are
  // unsharded during a pass. Values that are written replace those updates.

  // The whole tensor, or else this rank's flat shard, in fp32. Undefined if the parameter has no such values
  // now.
  at::Tensor read(size_t index, zero::ModelState field, bool whole);
  void write(size_t index, zero::ModelState field, const at::Tensor& values, bool whole);

  // A copy of the whole weight on `rank` alone.
  at::Tensor gather_weight(size_t index, int rank);

  // Gathers a stage 3 weight for `GatheredParameters`. The caller uses this copy as the parameter's data
  // until reshard(). Below stage 3 it does nothing, and the result is undefined.
  at::Tensor unshard(size_t index);
  void reshard(size_t index);

  // Gives the parameter these weights. A master keeps its precision wherever it still rounds to the weight.
  void set_weight(size_t index, const at::Tensor& weights);

  // Moves this rank's masters, optimizer state or both between its GPU and the host, and returns the bytes
  // that moved. The engine still trains with them on the host, by copying each chunk to the GPU and back.
  int64_t move_states(bool masters, bool states, at::Device target);

  // Brings the masters up to date with the caller's edits of weights. Call it before using shards directly.
  void write_back_edits();

 private:
  struct ParamState {
    bool required_gradient;  // At the start.
    at::Tensor original;     // Until it is loaded.
    zero::ParamShard* shard = nullptr;
    at::Tensor buffer_view;                  // The weight's part of its flat buffer.
    std::optional<ResidentWeight> resident;  // Unless stage 3 releases the weight.
    bool unsharded = false;
    // As they were when the weight last agreed with its master. The fingerprint is of this rank's shard.
    int64_t version = 0;
    at::Tensor fingerprint;
  };

  std::vector<nn::UnitSpec> adopt(const std::vector<std::string>& unit_names,
                                  const std::vector<WrappedParam>& params);
  void copy_values(const std::vector<WrappedParam>& params);
  void remember_weights();
  static at::Tensor fingerprint_of(const ParamState& state);
  bool take_new_data(size_t index);
  void notice_edits(size_t first, size_t count = 1);
  void copy_to_master(size_t index, const at::Tensor& weights);
  void refresh_weight(size_t index);

  std::deque<ops::Parameter> parameters_;
  std::vector<ParamState> states_;
  std::vector<int64_t> sharded_params_;  // By unit: how many of its parameters are not unsharded.
  engine::TrainEngine engine_;
  zero::ShardedModel& model_ = engine_.model();
  zero::ParamCoordinator& coordinator_ = engine_.coordinator();
  Gradients gradients_{engine_};
};

}  // namespace shoal::interop
