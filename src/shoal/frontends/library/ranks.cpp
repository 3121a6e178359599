#include "shoal/ranks.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/world.h"
#include "shoal/core/log.h"
#include "shoal/core/resources.h"

namespace shoal {

Ranks::Ranks() {
  const RankInfo own = comm::find_rank_info();
  mute_log(own.rank != 0);
  accelerator::configure_process(threads_for_rank(own));
  world_ = comm::join_world();
}

int Ranks::rank() const { return world_->rank(); }

int Ranks::size() const { return world_->size(); }

c10::Device Ranks::device() const { return accelerator::device(); }

void Ranks::sum(const at::Tensor& values) const {
  require(values.defined() && values.is_contiguous(), "Ranks::sum needs a contiguous tensor");
  world_->all_reduce(values, comm::Reduction::Sum, "Ranks::sum");
}

}  // namespace shoal
