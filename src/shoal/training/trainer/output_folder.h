#pragma once

#include "shoal/io/checkpoint/checkpoint_manager.h"
#include "shoal/io/checkpoint/folder_lock.h"
#include "shoal/models/destination.h"
#include "shoal/training/trainer/options.h"
#include "shoal/training/zero/sharded_model.h"

namespace shoal::trainer {

// Where a run's results go. It keeps a second run out, and an earlier run's work until it has better. Its
// methods are collective unless they say otherwise.
class OutputFolder {
 public:
  // Only checks, and settles a save that a kill interrupted, so a run that is refused later has lost nothing.
  OutputFolder(const TrainOptions& options, comm::Communicator& world);

  checkpoint::CheckpointManager::Found newest_checkpoint();

  // Creates and locks the folder, and refuses it if saving there would harm an input or a user's file.
  void claim(const models::Model& model, const data::Dataset& data);

  // Refuses a disk that cannot take that many more checkpoints, steps' metrics and the result.
  void require_space(const models::Model& model, const zero::ShardedModel& sharded, int64_t saves,
                     int64_t steps);

  // On rank 0 alone: whether a checkpoint that nobody planned would leave room for the result.
  bool has_space_to_spare() const;

  // After a checkpoint: an Error if the next cannot fit, since the steps until then would be lost.
  void stop_if_full() const;

  // On rank 0 alone, once the run is sure to start.
  void start_metrics(int64_t steps_done) const;

  enum class Older {
    Keep,
    Prune,      // As --keep-last says.
    Automatic,  // This one was not asked for, and goes when the run has saved anything newer.
  };

  // A model or adapter folder with the masters as its weights, plus the optimizer's state and `state`.
  fs::path save_checkpoint(const models::Model& model, const zero::ShardedModel& sharded, int64_t step,
                           const Json& state, Older older);

  // Makes the folder itself a model or adapter folder, in the training dtype.
  void save_result(const models::Model& model, const zero::ShardedModel& sharded);

 private:
  void lock_and_check();
  void require_shared() const;
  void protect_inputs(const std::vector<fs::path>& weight_sources) const;
  void discard_automatic_checkpoint();

  const TrainOptions& options_;
  comm::Communicator& world_;
  checkpoint::CheckpointManager store_;

  // The rest is rank 0's.
  std::optional<checkpoint::FolderLock> lock_;
  std::optional<models::Destination> destination_;
  std::optional<fs::path> automatic_checkpoint_;
  double checkpoint_bytes_ = 0;
  double result_bytes_ = 0;
};

}  // namespace shoal::trainer
