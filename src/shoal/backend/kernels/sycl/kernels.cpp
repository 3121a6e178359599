#include "shoal/backend/kernels/sycl/kernels.h"

#include <sycl/ext/oneapi/bfloat16.hpp>
#include <sycl/sycl.hpp>

#include "shoal/backend/kernels/gpu/launched_kernels.h"
#include "shoal/core/error.h"

namespace shoal::kernels {
namespace {

using BFloat16 = sycl::ext::oneapi::bfloat16;

struct WorkGroup : gpu::WorkItem {
  void barrier() const { sycl::group_barrier(ids.get_group()); }

  float subgroup_sum(float value) const {
    return sycl::reduce_over_group(ids.get_sub_group(), value, sycl::plus<>());
  }
  float subgroup_max(float value) const {
    return sycl::reduce_over_group(ids.get_sub_group(), value, sycl::maximum<>());
  }

  static float multiply_add(float a, float b, float c) { return sycl::fma(a, b, c); }
  static float from_fp16(uint16_t bits) { return sycl::bit_cast<sycl::half>(bits); }
  static float from_bf16(uint16_t bits) { return sycl::bit_cast<float>(uint32_t{bits} << 16); }
  static uint16_t to_fp16(float value) { return sycl::bit_cast<uint16_t>(sycl::half(value)); }
  static uint16_t to_bf16(float value) { return sycl::bit_cast<uint16_t>(BFloat16(value)); }

  sycl::nd_item<1> ids;
};

WorkGroup work_group(sycl::nd_item<1> ids, int items, int64_t first_group) {
  const sycl::sub_group subgroup = ids.get_sub_group();
  return {{.index = first_group + static_cast<int64_t>(ids.get_group_linear_id()),
           .item = static_cast<int>(ids.get_local_linear_id()),
           .items = items,
           .subgroup = static_cast<int>(subgroup.get_group_linear_id()),
           .subgroups = static_cast<int>(subgroup.get_group_linear_range()),
           .lane = static_cast<int>(subgroup.get_local_linear_id()),
           .lanes = static_cast<int>(subgroup.get_local_linear_range())},
          ids};
}

struct SyclLauncher {
  // The number of work-items in one launch must fit in an int.
  static constexpr int64_t kMaxGroups = int64_t{1} << 22;

  template <typename Kernel>
  static void launch(void* queue, const Kernel& kernel, int64_t first_group, int64_t groups) {
    static_assert(kMaxGroups * Kernel::kItems <= std::numeric_limits<int>::max());
    const auto run = [=](sycl::nd_item<1> ids) {
      auto local =
          sycl::ext::oneapi::group_local_memory_for_overwrite<typename Kernel::Local>(ids.get_group());
      kernel(work_group(ids, Kernel::kItems, first_group), *local);
    };
    try {
      const sycl::nd_range<1> range(groups * Kernel::kItems, Kernel::kItems);
      static_cast<sycl::queue*>(queue)->parallel_for(range, run);
    } catch (const sycl::exception& error) {
      fail("a SYCL kernel did not start: ", error.what());
    }
  }
};

}  // namespace

std::unique_ptr<GpuKernelSet> make_sycl_kernels(DeviceHooks hooks) {
  return std::make_unique<gpu::LaunchedKernels<SyclLauncher>>(hooks);
}

}  // namespace shoal::kernels
