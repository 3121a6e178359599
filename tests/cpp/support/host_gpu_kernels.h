#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstring>
#include <limits>
#include <new>

#include "shoal/backend/kernels/gpu/launched_kernels.h"

// The bodies of the CUDA and SYCL kernels, run at once on the calling thread, in host memory.
namespace shoal::testing {

// Fills memory with NaNs, so that reading what was never written shows.
inline void* poison(void* memory, size_t bytes) { return std::memset(memory, 0xFF, bytes); }

inline constexpr kernels::DeviceHooks kHostHooks = {
    .current_stream = []() -> void* { return nullptr; },
    .allocate = [](size_t bytes) { return poison(::operator new(bytes), bytes); },
    .release = [](void* memory) { ::operator delete(memory); }};

struct HostArithmetic {
  static float multiply_add(float a, float b, float c) { return a * b + c; }
  static float from_fp16(uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }
  static float from_bf16(uint16_t bits) { return c10::BFloat16(bits, c10::BFloat16::from_bits()); }
  static uint16_t to_fp16(float value) { return c10::Half(value).x; }
  static uint16_t to_bf16(float value) { return c10::BFloat16(value).x; }
};

// A work-group of one item.
struct LoneItem : kernels::gpu::WorkItem, HostArithmetic {
  void barrier() const {}
  float subgroup_sum(float value) const { return value; }
  float subgroup_max(float value) const { return value; }
};

struct LoneItemLauncher {
  static constexpr int64_t kMaxGroups = std::numeric_limits<int64_t>::max();

  template <typename Kernel>
  static void launch(void* /*stream*/, const Kernel& kernel, int64_t first_group, int64_t groups) {
    typename Kernel::Local local{};
    for (int64_t index = first_group; index < first_group + groups; ++index) {
      kernel(LoneItem{{.index = index, .items = 1, .subgroups = 1, .lanes = 1}, {}}, local);
    }
  }
};

inline const kernels::GpuKernelSet& host_gpu_kernels() {
  static const kernels::gpu::LaunchedKernels<LoneItemLauncher> launched(kHostHooks);
  return launched;
}

}  // namespace shoal::testing
