#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/dtype.h"
#include "shoal/core/file.h"
#include "shoal/core/layout/paging.h"
#include "shoal/models/format_names.h"
#include "shoal/nn/adapter_map.h"

// These are only declared, so that the scheduler and the server compile without LibTorch.
namespace at {
class Tensor;
}
namespace shoal::comm {
class Communicator;
}
namespace shoal::models {
class Model;
}

namespace shoal::inference {

struct ModelRunnerOptions {
  std::string name;                         // A model, adapter or checkpoint folder, or a hub name.
  std::optional<std::string> base;          // Overrides the base model that an adapter names.
  std::optional<DType> dtype;               // Of the weights and the cache. By default, as stored or trained.
  models::QuantizationChoice quantization;  // Of the matrices, instead of that dtype.
  std::vector<std::string> adapters;        // More adapters over the same base, with the ids from 1 on.
};

// What a scheduler must know of a model.
struct ModelInfo {
  fs::path settings_folder;               // Has generation_config.json, or else config.json.
  fs::path text_folder;                   // Has the tokenizer and chat template, if there are any.
  std::optional<fs::path> chat_template;  // An adapter's own, if it replaces that of the text folder.
  DType dtype;
  int64_t vocabulary_size;
  int64_t max_positions;    // The longest sequence that it was made for.
  bool has_position_limit;  // Whether a longer one is impossible, as with learned positions.
  int64_t weight_bytes;     // This and the next three are the largest of any rank.
  int64_t weight_count;
  int64_t multiplies_per_token;   // In the layers, counting only the experts that a token visits.
  layout::CacheSize cache_bytes;  // Of one block or state in each pool.
  std::optional<int64_t> window;  // The widest sliding window, if any layer has one.
  // The length beyond which RoPE's frequencies change. Longer sequences cannot use the prefix cache.
  std::optional<int64_t> rope_changes_after;
  bool rope_change_restarts;  // Whether a sequence that grows past that point is computed again.

  // The first three members again, for each adapter from id 1 on.
  struct AdapterFiles {
    fs::path settings_folder, text_folder;
    std::optional<fs::path> chat_template;
  };
  std::vector<AdapterFiles> adapters;

  int64_t bytes_of(const layout::CacheSize& size) const {
    return size.blocks * cache_bytes.blocks + size.sliding_blocks * cache_bytes.sliding_blocks +
           size.states * cache_bytes.states;
  }
};

// The input of one forward pass: the next tokens of several sequences, concatenated.
struct ModelInput {
  std::vector<int64_t> ids;
  std::vector<layout::PagedChunk> chunks;
  std::vector<int64_t> lengths;         // For each chunk, as in nn::SequenceSpan.
  std::vector<int64_t> wanted;          // The indices in `ids` whose logits are needed, ascending.
  std::vector<nn::AdapterId> adapters;  // For each chunk. If empty, all use the model's own adapter.

  // For each chunk, its block table in the sliding pool. If empty, that pool uses the chunks' own tables.
  std::vector<std::vector<int32_t>> sliding_blocks;

  // The blocks to copy before the pass, in order, as pairs of a source and a destination in each pool.
  std::vector<int64_t> block_copies, sliding_block_copies;
};

// Runs a packed model with a KV cache, turning a ModelInput into logits. With several ranks it is tensor
// parallel. All ranks construct it. Rank 0 then uses it as if it were alone, while the others call
// run_worker().
class ModelRunner {
 public:
  // Checks the model and reads no weights, so that bad requests can be refused at once.
  ModelRunner(const ModelRunnerOptions& options, const std::shared_ptr<comm::Communicator>& world);

  // Runs over a model that someone else owns and has packed, such as one in training. The ranks are the
  // model's tensor-parallel group. Between steps, the owner may pack the model again in the same format. A
  // model that is to have adapters must have one already, because that decides the dtype of the KV cache.
  explicit ModelRunner(const models::Model& model);
  ~ModelRunner();

  // See Model::check_adapter and Model::weight_version.
  void check_adapter(nn::AdapterId adapter) const;
  int64_t weight_version() const;

  const models::Model& model() const;
  const ModelInfo& info() const;

  // Describes how tensor parallelism splits the layers.
  std::string describe_plan() const;

  // Reserves the KV cache, and packs the weights if the runner owns them. Call it once, before logits().
  void load(const layout::CacheSize& cache);

  // fp32 [wanted, vocabulary], on the host.
  at::Tensor logits(const ModelInput& input);

  // Throws if another rank has died, which otherwise only the next forward pass would show.
  void check_ranks();

  // Joins in rank 0's calls, until rank 0 calls stop_workers() or destroys its runner.
  void run_worker();

  // Ends the other ranks' run_worker(). Returns false if an error has left them in the middle of a call. They
  // may call run_worker() again, but from then on the destructor does not stop them.
  bool stop_workers();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shoal::inference
