#include "shoal/training/interop/offload_states.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/training/interop/wrapped_model.h"

namespace shoal::interop {
namespace {

int64_t move_store(zero::OffloadBuffer& store, at::Device target) {
  if (store.device() == target) return 0;
  store = zero::OffloadBuffer(store.memory().to(target));
  return static_cast<int64_t>(store.memory().nbytes());
}

int64_t move_stores(WrappedModel& model, bool masters, bool states, at::Device target) {
  int64_t bytes = 0;
  for (size_t index = 0; index < model.size(); ++index) {
    const zero::ParamShard& shard = model.shard(index);
    // State that the config offloads is off the GPU already.
    if (shard.update_device().is_cpu()) continue;
    if (masters && shard.has_master()) bytes += move_store(shard.buffer(zero::kMaster), target);
    for (size_t state = 0; states && state < shard.state_names().size(); ++state) {
      bytes += move_store(shard.buffer(zero::optimizer_state(state)), target);
    }
  }
  return bytes;
}

}  // namespace

int64_t offload_states(WrappedModel& model, bool masters, bool states) {
  return move_stores(model, masters, states, at::kCPU);
}

int64_t reload_states(WrappedModel& model) { return move_stores(model, true, true, accelerator::device()); }

}  // namespace shoal::interop
