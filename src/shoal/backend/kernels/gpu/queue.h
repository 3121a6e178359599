#pragma once

#include <algorithm>
#include <memory>

#include "shoal/backend/kernels/gpu/device_hooks.h"
#include "shoal/backend/kernels/gpu/work_group.h"
#include "shoal/core/parallel.h"

namespace shoal::kernels::gpu {

// Device memory that may be freed as soon as the kernels that use it are queued.
using Scratch = std::unique_ptr<float, void (*)(void*)>;

// Puts kernels on the calling thread's current stream. A Launcher has
//
//   static constexpr int64_t kMaxGroups;  in one launch
//   static void launch(void* stream, const Kernel&, int64_t first_group, int64_t groups);  throws on failure
template <typename Launcher>
class Queue {
 public:
  explicit Queue(DeviceHooks hooks) : hooks_(hooks) {}

  template <typename Kernel>
  void run_groups(int64_t groups, const Kernel& kernel) const {
    for (int64_t first = 0; first < groups; first += Launcher::kMaxGroups) {
      Launcher::launch(hooks_.current_stream(), kernel, first,
                       std::min(Launcher::kMaxGroups, groups - first));
    }
  }

  template <typename Body>
  void run_each(int64_t count, const Body& body) const {
    run_groups(ceil_div(count, Each<Body>::kItems), Each<Body>{count, body});
  }

  Scratch scratch(int64_t floats) const {
    return {floats > 0 ? static_cast<float*>(hooks_.allocate(floats * sizeof(float))) : nullptr,
            hooks_.release};
  }

 private:
  DeviceHooks hooks_;
};

}  // namespace shoal::kernels::gpu
