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
constexpr int64_t kSpareStates = 8;
constexpr int64_t kWidestSpareWindow = 1024;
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

// The memory that the weights leave for caches. Weights that do not fit are an InputError.
int64_t cache_budget_bytes(int64_t weight_bytes, const LimitChoices& choices, const Resources& rank) {
  if (weight_bytes > rank.memory_bytes) {
    const std::string shortage =
        concat("the weights take ", format_bytes(weight_bytes), ", but only ",
               format_bytes(rank.memory_bytes), " of memory is available; --quantize int4 takes least");
    // A user who sets the cache size may know of memory that is not counted here, such as swap space.
    require(choices.cache_tokens.has_value(), shortage,
            ", and with --kv-cache-tokens they are loaded anyway");
    log_warning(shortage);
  }
  constexpr double kShareOfFreeMemory = 0.8;
  const int64_t free_bytes = std::max<int64_t>(rank.memory_bytes - weight_bytes - kWorkingBytes, 0);
  return static_cast<int64_t>(kShareOfFreeMemory * free_bytes);
}

// Recurrent states take at most half of the cache's memory, but there are always two, so that one sequence
// can run on from a snapshot. Fewer sequences run at once if there are too few.
void fit_states(const ModelInfo& model, int64_t budget_bytes, Limits& limits) {
  if (model.cache_bytes.states == 0) return;
  const int64_t affordable = std::max<int64_t>(budget_bytes / 2 / model.cache_bytes.states, 2);
  limits.spare.states = std::min(kSpareStates, affordable / 2);
  limits.sequences = std::min(limits.sequences, affordable - limits.spare.states);
  limits.cache.states = limits.sequences + limits.spare.states;
}

// A block also costs an entry in the prefix cache's index, even if no layer stores anything in it.
int64_t block_cost(int64_t bytes) { return std::max<int64_t>(bytes, 4096); }

// The sliding blocks that one sequence of any length needs to run at full speed: a window and a batch.
int64_t sliding_blocks_for_one(const Limits& limits) {
  return blocks_in_window(*limits.window) + ceil_div(limits.prompt_budget, kBlockTokens) + 1;
}

// The sliding blocks that never run short: enough for every sequence, and the spares.
int64_t ample_sliding_blocks(const Limits& limits) {
  if (!limits.window) return 0;
  return sliding_blocks_for_one(limits) + (limits.sequences - 1) * (blocks_in_window(*limits.window) + 1) +
         limits.spare.sliding_blocks;
}

// Divides the memory between the two pools of blocks. Short sequences need equally many of each, so that is
// the starting point. The sliding pool then gives up the blocks that it can never use. It gives up more to
// let the main pool hold the model's whole context, but keeps half of the memory and enough for one sequence.
void fit_blocks(const ModelInfo& model, int64_t budget_bytes, Limits& limits) {
  constexpr int64_t kLeast = 4096 / kBlockTokens;
  const int64_t main_bytes = block_cost(model.cache_bytes.blocks);
  const int64_t sliding_bytes = model.cache_bytes.sliding_blocks;
  const int64_t context = std::max(ceil_div(model.max_positions, kBlockTokens), kLeast);
  const int64_t equal = std::max(budget_bytes / (main_bytes + sliding_bytes), kLeast);
  int64_t blocks = equal, sliding = 0;
  if (limits.window) {
    const int64_t share_bytes = std::max(budget_bytes - context * main_bytes, budget_bytes / 2);
    const int64_t kept = std::max(share_bytes / sliding_bytes, sliding_blocks_for_one(limits));
    sliding = std::min({equal, ample_sliding_blocks(limits), kept});
    if (sliding >= sliding_blocks_for_one(limits)) {
      blocks = std::max(equal, (budget_bytes - sliding * sliding_bytes) / main_bytes);
    }
  }
  limits.cache.blocks = std::min(blocks, limits.sequences * context);
  limits.cache.sliding_blocks = std::min(sliding, limits.cache.blocks);
}

layout::CacheSize choose_spares(const ModelInfo& model) {
  layout::CacheSize spare{.blocks = kSpareBytes / block_cost(model.cache_bytes.blocks)};
  if (!model.window) return spare;
  spare.sliding_blocks = kSpareBytes / block_cost(model.cache_bytes.sliding_blocks);
  // A chat's next turn may leave out the last reply's reasoning, and then needs the window from before that
  // reply. Two more windows of spares keep it. Very wide windows get less, since they would keep gigabytes.
  if (*model.window < model.max_positions) {
    spare.sliding_blocks += 2 * blocks_in_window(std::min(*model.window, kWidestSpareWindow));
  }
  return spare;
}

Limits fit_limits(const ModelInfo& model, const LimitChoices& choices, const Resources& rank,
                  int64_t cache_bytes) {
  const int64_t smallest = rank.on_gpu ? kGpuBatch : smallest_efficient_batch(model);
  const int64_t largest = std::max(smallest, kFullBatch);
  const auto timely = static_cast<int64_t>(kStepSeconds * kMultipliesPerThreadSecond * rank.threads /
                                           model.multiplies_per_token);
  const int64_t budget = choices.batch_tokens.value_or(std::clamp(timely, smallest, largest));

  const int64_t logit_rows =
      (rank.on_gpu ? kGpuLogitBytes : kLogitBytes) / (model.vocabulary_size * bytes_of(DType::Fp32));
  Limits limits{.spare = choose_spares(model),
                .sequences = std::clamp<int64_t>(logit_rows, 1, std::min(budget, kMostSequences)),
                .budget = budget,
                .prompt_budget = choices.batch_tokens.value_or(largest),
                .scored_rows = std::max<int64_t>(logit_rows, 1),
                .window = model.window,
                .rope_changes_after = model.rope_changes_after,
                .rope_change_restarts = model.rope_change_restarts};
  fit_states(model, cache_bytes, limits);
  if (choices.cache_tokens) {
    limits.cache.blocks = ceil_div(*choices.cache_tokens, kBlockTokens);
    limits.cache.sliding_blocks = std::min(limits.cache.blocks, ample_sliding_blocks(limits));
  } else {
    fit_blocks(model, cache_bytes - model.bytes_of(limits.cache), limits);
  }
  return limits;
}

}  // namespace

int64_t blocks_in_window(int64_t window) { return ceil_div(window - 1, kBlockTokens) + 1; }

Resources find_resources(int threads, int neighbours, comm::Communicator& world) {
  const std::optional<accelerator::DeviceMemory> gpu = accelerator::device_memory();
  const int64_t own = gpu ? gpu->available : available_bytes() / neighbours;
  const int64_t least = -comm::all_reduce_number(world, -own, comm::Reduction::Max, "the free memory");
  return {.threads = threads, .memory_bytes = least, .on_gpu = gpu.has_value()};
}

Limits choose_limits(const ModelInfo& model, const LimitChoices& choices, const Resources& rank) {
  return fit_limits(model, choices, rank, cache_budget_bytes(model.weight_bytes, choices, rank));
}

std::pair<Limits, Limits> choose_limits_with_draft(const ModelInfo& model, const ModelInfo& draft,
                                                   const LimitChoices& choices, const Resources& rank) {
  constexpr layout::CacheSize kUsualSequence = {256, 256, 1};
  const int64_t both = cache_budget_bytes(model.weight_bytes + draft.weight_bytes, choices, rank);
  const double share = static_cast<double>(draft.bytes_of(kUsualSequence)) /
                       block_cost(model.bytes_of(kUsualSequence) + draft.bytes_of(kUsualSequence));
  const auto draft_bytes = static_cast<int64_t>(share * both);
  return {fit_limits(model, choices, rank, both - draft_bytes),
          fit_limits(draft, choices, rank, draft_bytes)};
}

}  // namespace shoal::inference
