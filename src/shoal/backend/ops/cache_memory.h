#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/core/dtype.h"

namespace shoal::ops {

// An uninitialized tensor for a cache of generation, on the device. On the CPU, a page takes no memory until
// it is first written, and KvLayer::kSlackBytes after the end are readable.
at::Tensor reserve_cache_memory(at::IntArrayRef sizes, DType dtype);

}  // namespace shoal::ops
