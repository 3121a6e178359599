#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shoal/ranks.h"

namespace shoal {

// ZeRO for any model that is made of LibTorch's operations. Every method but the getters is collective.
class Trainer {
 public:
  struct Parameter {
    std::string name;
    // A leaf, which is frozen unless it requires a gradient. It keeps its identity and shape, but takes rank
    // 0's values, the rank's device and the config's dtype. At stage 3 it can be read only while in use.
    at::Tensor tensor;
    bool is_embedding = false;  // A table or an output head, which Muon leaves to AdamW.
  };

  struct Model {
    std::vector<Parameter> shared;               // In use throughout a pass.
    std::vector<std::vector<Parameter>> blocks;  // Each is in use within its run_block().
  };

  struct Step {
    double loss;           // The mean over micro-batches and ranks.
    double gradient_norm;  // Before clipping.
    double learning_rate;  // Under Muon, that of the parameters which get AdamW.
    bool skipped;          // Because a gradient was not finite.
  };

  // `config` is a ds_config.json. `total_steps` is the length of a schedule for which it gives none.
  Trainer(const Ranks& ranks, const Model& model, const std::filesystem::path& config, int64_t total_steps);
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  ~Trainer();

  // As the config comes to.
  at::ScalarType dtype() const;
  int64_t micro_batch_size() const;
  int64_t micro_batches() const;  // On each rank, in a step.

  // Skipped steps count too.
  int64_t steps_taken() const;

  // Calls `loss` for each micro-batch and runs backward from the one value that it returns, then clips and
  // updates. If `loss` or its backward throws on every rank, the step leaves no trace.
  Step step(const std::function<at::Tensor(int64_t micro_batch)>& loss);

  // Calls `forward` with gradients off.
  at::Tensor evaluate(const std::function<at::Tensor()>& forward);

  // Within those two, calls `forward` with a block in use. At stage 3 all ranks run the same blocks in order.
  at::Tensor run_block(size_t block, const std::function<at::Tensor()>& forward);

  // A whole copy in fp32.
  at::Tensor read(const std::string& name);

  // The folder appears only when it is complete, and loads at any stage and rank count. It may replace
  // an earlier checkpoint, but nothing else.
  void save(const std::filesystem::path& folder);
  void load(const std::filesystem::path& folder);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shoal
