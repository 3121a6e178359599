// The SYCL kernels on the CPU's OpenCL device, which reads ordinary host memory. icpx builds this into a
// library that gpu_kernels_test.cpp loads.
#include <sycl/sycl.hpp>

#include <cstring>

#include "shoal/backend/kernels/sycl/kernels.h"
#include "shoal/core/error.h"

namespace {

sycl::queue& queue() {
  static sycl::queue only(sycl::cpu_selector_v, sycl::property::queue::in_order());
  return only;
}

void* allocate_nans(size_t bytes) { return std::memset(sycl::malloc_shared(bytes, queue()), 0xFF, bytes); }

void release(void* memory) {
  queue().wait();
  sycl::free(memory, queue());
}

}  // namespace

extern "C" const shoal::kernels::GpuKernelSet* sycl_kernels() {
  shoal::ensure(queue().get_device().has(sycl::aspect::usm_system_allocations),
                "the SYCL device cannot read host memory");
  static const auto kernels =
      shoal::kernels::make_sycl_kernels({[]() -> void* { return &queue(); }, allocate_nans, release});
  return kernels.get();
}

extern "C" void wait_for_sycl() { queue().wait_and_throw(); }
