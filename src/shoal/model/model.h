#pragma once

#include <optional>
#include <string>

#include "shoal/hub/weights.h"
#include "shoal/model/decoder.h"
#include "shoal/model/folder.h"

namespace shoal::model {

// The ranks that share the model's layers, and the user's rules for cutting them.
struct Parallelism {
  std::shared_ptr<comm::Communicator> group = comm::single_rank();
  config::PartitionRules rules;
};

struct ModelOptions {
  std::string name;  // A folder or a hub name.
  Tuning tuning;
  std::optional<fs::path> adapter;  // A PEFT folder to start from. Its settings replace the tuning's LoRA.
  bool random_weights = false;
  uint64_t seed = 0;
  Parallelism parallelism;
};

// A decoder and where its weights come from. The constructor downloads what it must and checks every tensor's
// name and shape, but reads no values.
class Model {
 public:
  explicit Model(const ModelOptions& options);

  const fs::path& folder() const { return folder_; }
  const ModelConfig& config() const { return config_; }
  const Decoder& decoder() const { return decoder_; }
  const ParameterTable& parameters() const { return decoder_.parameters(); }

  const tensor_parallel::Plan& plan() const { return parameters().plan(); }

  // The adapter's where it has its own. Held in memory, so that a long run does not depend on its inputs'
  // folders.
  const Companions& companions() const { return companions_; }

  // What to write beside the adapter's tensors, if there is one.
  std::optional<AdapterConfig> adapter_config() const;

  // Of the base model's config, its tensor names and shapes and the first values of each, as first opened. It
  // tells models apart without reading them whole.
  uint64_t fingerprint() const { return fingerprint_; }

  // From now on the tensors in this folder, a save of the same model or adapter, take the place of the first
  // ones.
  void overlay(const fs::path& saved);

  // Part of the starting value of this rank's share of a parameter: flat, in its stored dtype.
  at::Tensor read(const layout::TensorSpec& spec, layout::Range range) const;

  // Some of its stored_rows, with the adapter merged in.
  at::Tensor read_merged(const layout::TensorSpec& spec, layout::Range rows) const;

  // Gives the decoder those merged weights, for generation.
  void pack(DType dtype, std::optional<Quantization> quantization);

 private:
  struct Stored {
    const hub::WeightFiles* files;  // Null for a parameter that starts from its fill.
    std::string name;
  };

  at::Tensor read_runs(const layout::TensorSpec& spec, std::span<const layout::Range> runs) const;
  uint64_t sample_checksum() const;
  Stored locate(const layout::TensorSpec& spec) const;
  void check(const hub::WeightFiles& files, const fs::path& folder) const;

  std::string name_;
  fs::path folder_;
  std::optional<hub::WeightFiles> base_;
  std::optional<hub::WeightFiles> adapter_;
  ModelConfig config_;
  Decoder decoder_;
  Companions companions_;
  RandomKey fill_key_;
  uint64_t fingerprint_ = 0;
};

}  // namespace shoal::model
