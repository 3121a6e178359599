#include "shoal/backend/accelerator/placement.h"

#include <atomic>

#include "shoal/core/error.h"
#include "shoal/core/rank_environment.h"
#include "shoal/core/strings.h"

namespace shoal::accelerator {
namespace {

constexpr int kNotAsked = -1;
std::atomic<int> asked = kNotAsked;

}  // namespace

void ask_for_gpu(int index) { asked = index; }

int gpu_index(int count) {
  if (const int index = asked; index != kNotAsked) {
    require(index < count, "args.device_rank or LOCAL_RANK names GPU ", index, ", but only ", count,
            " are visible");
    return index;
  }
  const RankInfo rank = rank_from_environment().value_or(RankInfo());
  // A launcher may show each rank only its own GPU. Most then set LOCAL_RANK to 0, but Slurm counts on.
  const bool is_shown_by_slurm = count == 1 && environment("SLURM_LOCALID") && !environment("LOCAL_RANK");
  require(!rank.knows_host || rank.local_rank < count || is_shown_by_slurm, "there are ", rank.local_size,
          " ranks on this host but ", count,
          " GPUs. Start one rank for each, or set LOCAL_RANK=0 if each rank sees only its own");
  return rank.local_rank % count;
}

}  // namespace shoal::accelerator
