#pragma once

#include <memory>

#include "shoal/backend/kernels/common/kernel_set.h"
#include "shoal/backend/kernels/gpu/device_hooks.h"

namespace shoal::kernels {

// This is defined in the library shoal_kernels_sycl, which cmake/GpuKernels.cmake builds if icpx is found. It
// touches no device until a kernel is called.
std::unique_ptr<GpuKernelSet> make_sycl_kernels(DeviceHooks hooks);

}  // namespace shoal::kernels
