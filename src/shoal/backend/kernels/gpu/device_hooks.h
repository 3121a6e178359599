#pragma once

#include <cstddef>

namespace shoal::kernels {

// What the GPU kernels need from whoever owns the device's streams and memory.
struct DeviceHooks {
  // The calling thread's current stream: a cudaStream_t, or a pointer to an in-order sycl::queue. The
  // stream's device must be the thread's current one.
  void* (*current_stream)();

  // Allocates scratch memory on the device, aligned to 16 bytes. It is released while the kernels that use it
  // are still queued, so the allocator must be stream-ordered, as raw_alloc and raw_delete of LibTorch's
  // caching allocators are.
  void* (*allocate)(size_t bytes);
  void (*release)(void* memory);  // Must not throw.
};

}  // namespace shoal::kernels
