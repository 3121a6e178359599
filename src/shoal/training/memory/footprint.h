#pragma once

#include <array>
#include <limits>
#include <optional>
#include <string_view>

#include "shoal/training/memory/inventory.h"
#include "shoal/training/zero/policy.h"

// Predicts the peak memory of one rank in a training run.
namespace shoal::memory {

// The lengths of the data's rows, in tokens. The plan assumes a micro-batch of the longest row, filled up
// with rows of the typical length.
struct Rows {
  double longest = 0;
  double typical = 0;
  double count = std::numeric_limits<double>::infinity();
};

// What GRPO draws for each prompt.
struct Sampling {
  int64_t generations;
  int64_t max_new_tokens;
  bool needs_reference;
  Rows prompts;
};

struct Job {
  config::TrainSettings settings;
  bool activation_checkpointing = false;
  Rows rows;
  int ranks = 1;
  int ranks_per_host = 1;
  int threads = 1;  // For each rank.
  std::optional<Sampling> sampling;
};

// Makes it a job of GRPO, in which a row is a prompt with its samples. In the longest row they have all the
// tokens that they may, and in a typical one half of them.
void set_sampling(const Inventory& model, const Sampling& sampling, Job& job);

// The memory that a job may use, in bytes. The host's memory and the disk are shared by the ranks of one
// host.
struct Capacity {
  static constexpr double kUnlimited = std::numeric_limits<double>::infinity();

  double host = kUnlimited;
  double device = kUnlimited;  // For each rank.
  double disk = kUnlimited;
  fs::path swap_folder;         // The default for a job that has no nvme_path.
  bool disk_is_memory = false;  // The swap folder is on a tmpfs.
};

// Without a GPU, everything that is not on disk is on the host.
struct Bytes {
  double host = 0;
  double device = 0;
  double disk = 0;
};

// The peak memory of the rank that needs the most.
struct Footprint {
  // These follow from the shapes, and are exact.
  Bytes weights, gradients, optimizer;
  // These are estimates. The buffers are a step's other temporaries: gathered weights, logits and swap
  // buffers.
  Bytes activations, buffers, program;
  Bytes sampler;  // What GRPO's sampling adds to the peak of the others. It is an estimate too.

  // The sum of all parts, with the estimates multiplied by `margin`.
  Bytes total(double margin = 1) const;
  std::array<std::pair<std::string_view, Bytes>, 7> by_name() const;
};

// Converts to an integer, and clamps sizes that would overflow it.
int64_t whole_bytes(double bytes);

zero::Policy policy_of(const Inventory& model, const Job& job);

// With --batch-tokens, larger micro-batches than this are hardly faster, and only take more memory.
int64_t fast_micro_batch_tokens(const Inventory& model);

// The tokens of the largest micro-batch.
double tokens_of(const Inventory& model, const Job& job);

// Only GRPO's KV cache depends on the capacity: it shrinks if memory is short.
Footprint predict(const Inventory& model, const Job& job, const Capacity& capacity);

}  // namespace shoal::memory
