#include "shoal/training/engine/parking.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/training/engine/engine.h"

namespace shoal::engine {
namespace {

int64_t move_store(zero::Store& store, at::Device target) {
  if (store.home() == target) return 0;
  store = zero::Store(store.memory().to(target));
  return static_cast<int64_t>(store.memory().nbytes());
}

int64_t move_stores(Engine& engine, bool masters, bool states, at::Device target) {
  int64_t bytes = 0;
  for (size_t index = 0; index < engine.size(); ++index) {
    const zero::Piece& piece = engine.piece(index);
    // What the host updates rests where the config has put it.
    if (piece.update_device().is_cpu()) continue;
    if (masters && piece.has_master()) bytes += move_store(piece.store(zero::kMaster), target);
    for (size_t state = 0; states && state < piece.state_names().size(); ++state) {
      bytes += move_store(piece.store(zero::state_field(state)), target);
    }
  }
  return bytes;
}

}  // namespace

int64_t park(Engine& engine, bool masters, bool states) {
  return move_stores(engine, masters, states, at::kCPU);
}

int64_t unpark(Engine& engine) { return move_stores(engine, true, true, accelerator::device()); }

}  // namespace shoal::engine
