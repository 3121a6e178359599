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

// Trains any model made of LibTorch operations with ZeRO. Every method except the getters is collective.
class Trainer {
 public:
  struct Parameter {
    std::string name;
    // A leaf tensor, which is frozen unless it requires a gradient. It keeps its identity and shape, but gets
    // rank 0's values, the rank's device and the config's dtype. At stage 3 it is readable only while
    // gathered.
    at::Tensor tensor;
    bool is_embedding = false;  // Muon leaves embeddings and output heads to AdamW.
  };

  struct Model {
    std::vector<Parameter> shared;               // Gathered throughout forward and backward.
    std::vector<std::vector<Parameter>> blocks;  // Each is gathered during its run_block().
  };

  struct Step {
    double loss;           // The mean over micro-batches and ranks.
    double gradient_norm;  // Before clipping.
    double learning_rate;  // With Muon, this is the rate of the AdamW parameters.
    bool skipped;          // A gradient was not finite.
  };

  // `config` is a ds_config.json. `total_steps` is the schedule's length, unless the config gives one.
  Trainer(const Ranks& ranks, const Model& model, const std::filesystem::path& config, int64_t total_steps);
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  ~Trainer();

  // These return the resolved values of the config.
  at::ScalarType dtype() const;
  int64_t micro_batch_size() const;
  int64_t micro_batches() const;  // The gradient accumulation steps.

  // The count includes skipped steps.
  int64_t steps_taken() const;

  // Calls `loss` for each micro-batch and runs backward from the scalar that it returns, then clips and
  // updates. If `loss` or its backward throws on every rank, the step changes nothing.
  Step step(const std::function<at::Tensor(int64_t micro_batch)>& loss);

  // Calls `forward` with gradients off.
  at::Tensor evaluate(const std::function<at::Tensor()>& forward);

  // Inside step() or evaluate(), calls `forward` with a block's parameters gathered. At stage 3 all ranks
  // must run the same blocks in the same order.
  at::Tensor run_block(size_t block, const std::function<at::Tensor()>& forward);

  // Gathers a full fp32 copy of a parameter.
  at::Tensor read(const std::string& name);

  // A checkpoint appears only once it is complete, and loads at any stage and rank count. Saving may replace
  // an earlier checkpoint, but no other folder.
  void save(const std::filesystem::path& folder);
  void load(const std::filesystem::path& folder);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shoal
