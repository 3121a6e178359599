#include "shoal/backend/ops/cache_memory.h"

#include <sys/mman.h>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/kernels/common/kv_layer.h"

namespace shoal::ops {

at::Tensor reserve_cache_memory(at::IntArrayRef sizes, DType dtype) {
  if (!accelerator::device().is_cpu()) return at::empty(sizes, accelerator::options(dtype));
  // It has its own mmap, because the host arena hands out resident pages and never returns them to the OS.
  const size_t bytes = c10::multiply_integers(sizes) * bytes_of(dtype) + kernels::KvLayer::kSlackBytes;
  void* base =
      ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(base != MAP_FAILED, "the system refuses ", bytes >> 20,
          " MiB for the KV cache; ask for a smaller one");
  ::madvise(base, bytes, MADV_HUGEPAGE);
  return at::from_blob(
      base, sizes, [bytes](void* address) { ::munmap(address, bytes); }, accelerator::options(dtype));
}

}  // namespace shoal::ops
