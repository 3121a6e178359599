#include "shoal/training/engine/parking.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/training/engine/engine.h"

namespace shoal::engine {
namespace {

int64_t move_store(zero::OffloadBuffer& store, at::Device target) {
  if (store.home() == target) return 0;
  store = zero::OffloadBuffer(store.memory().to(target));
  return static_cast<int64_t>(store.memory().nbytes());
}

int64_t move_stores(TrainEngine& engine, bool masters, bool states, at::Device target) {
  int64_t bytes = 0;
  for (size_t index = 0; index < engine.size(); ++index) {
    const zero::ParamShard& shard = engine.shard(index);
    // What the host updates rests where the config has put it.
    if (shard.update_device().is_cpu()) continue;
    if (masters && shard.has_master()) bytes += move_store(shard.store(zero::kMaster), target);
    for (size_t state = 0; states && state < shard.state_names().size(); ++state) {
      bytes += move_store(shard.store(zero::state_field(state)), target);
    }
  }
  return bytes;
}

}  // namespace

int64_t park(TrainEngine& engine, bool masters, bool states) {
  return move_stores(engine, masters, states, at::kCPU);
}

int64_t unpark(TrainEngine& engine) { return move_stores(engine, true, true, accelerator::device()); }

}  // namespace shoal::engine
