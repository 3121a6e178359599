#include "shoal/inference/limits.h"

#include <algorithm>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/core/resources.h"
#include "shoal/core/strings.h"

namespace shoal::inference {
namespace {

using layout::kBlockTokens;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kLogitBytes = 48 * kMiB;
constexpr int64_t kSpareBytes = 32 * kMiB;
constexpr int64_t kWorkingBytes = 300 * kMiB;
constexpr int64_t kMostSequences = 256;

// The speed is assumed and not measured, so that the same command always forms the same batches.
constexpr double kMultipliesPerThreadSecond = 30e9;
constexpr double kStepSeconds = 0.4;

// With fewer tokens for each weight, a matrix product is memory-bound. Beyond the full size a batch gains
// little speed, while its activations keep growing.
constexpr int64_t kTokensPerWeight = 16;
constexpr int64_t kSmallestBatch = 64;
constexpr int64_t kFullBatch = 512;

// A GPU needs about this many tokens to be busy, and computes them in a fraction of a second.
constexpr int64_t kGpuBatch = 2048;
constexpr int64_t kGpuLogitBytes = 256 * kMiB;

// A token visits only some of the experts, so a batch needs proportionally more tokens to be efficient.
int64_t smallest_efficient_batch(const ModelInfo& model) {
  return std::clamp(kTokensPerWeight * model.weight_count / model.multiplies_per_token, kSmallestBatch,
                    2 * kFullBatch);
}

int64_t affordable_cache_tokens(const ModelInfo& model, const Resources& rank, int64_t sequences) {
  constexpr int64_t kLeast = 4096;
  constexpr double kShareOfFreeMemory = 0.8;
  const int64_t free_bytes = rank.memory_bytes - model.weight_bytes - kWorkingBytes;
  const auto tokens = static_cast<int64_t>(kShareOfFreeMemory * free_bytes / model.cache_bytes_per_token);
  return std::clamp(tokens, kLeast, sequences * std::max(model.max_positions, kLeast));
}

}  // namespace

Resources find_resources(int threads, int neighbours, comm::Communicator& world) {
  const std::optional<accelerator::DeviceMemory> gpu = accelerator::device_memory();
  const int64_t own = gpu ? gpu->available : available_bytes() / neighbours;
  const int64_t least = -comm::all_reduce_number(world, -own, comm::Reduction::Max, "the free memory");
  return {.threads = threads, .memory_bytes = least, .on_gpu = gpu.has_value()};
}

Limits choose_limits(const ModelInfo& model, const LimitChoices& choices, const Resources& rank) {
  if (model.weight_bytes > rank.memory_bytes) {
    const std::string shortage =
        concat("the weights take ", format_bytes(model.weight_bytes), ", but only ",
               format_bytes(rank.memory_bytes), " of memory is available; --quantize int4 takes least");
    // A user who sets the cache size may know of memory that is not counted here, such as swap space.
    require(choices.cache_tokens.has_value(), shortage,
            ", and with --kv-cache-tokens they are loaded anyway");
    log_warning(shortage);
  }
  const int64_t smallest = rank.on_gpu ? kGpuBatch : smallest_efficient_batch(model);
  const int64_t largest = std::max(smallest, kFullBatch);
  const auto timely = static_cast<int64_t>(kStepSeconds * kMultipliesPerThreadSecond * rank.threads /
                                           model.multiplies_per_token);
  const int64_t budget = choices.batch_tokens.value_or(std::clamp(timely, smallest, largest));

  const int64_t logit_rows =
      (rank.on_gpu ? kGpuLogitBytes : kLogitBytes) / (model.vocabulary_size * bytes_of(DType::Fp32));
  const int64_t sequences = std::clamp<int64_t>(logit_rows, 1, std::min(budget, kMostSequences));
  const int64_t cache_tokens = choices.cache_tokens.value_or(affordable_cache_tokens(model, rank, sequences));
  return {.cache_blocks = ceil_div(cache_tokens, kBlockTokens),
          .spare_blocks = kSpareBytes / (kBlockTokens * model.cache_bytes_per_token),
          .sequences = sequences,
          .budget = budget,
          .prompt_budget = choices.batch_tokens.value_or(largest),
          .scored_rows = std::max<int64_t>(logit_rows, 1),
          .rope_changes_after = model.rope_changes_after,
          .rope_change_restarts = model.rope_change_restarts};
}

}  // namespace shoal::inference
