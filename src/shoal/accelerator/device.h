#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/base/dtype.h"

namespace shoal::accelerator {

// Where this rank computes. Only the CPU is supported; asking for another device is an InputError.
at::Device device();

at::ScalarType scalar_type(DType dtype);
DType dtype_of(const at::Tensor& tensor);

// Options for a tensor on this rank's device.
at::TensorOptions options(DType dtype);

// Whether operations on the tensor use kernels/cpu. If not, they take their plain forms, which run anywhere.
// SHOAL_KERNELS=plain forces those.
bool has_cpu_kernels(const at::Tensor& tensor);

// Overrides SHOAL_KERNELS, so that a test can compare the two forms.
void force_plain_forms(bool forced);

// Sets the thread count and the CPU allocator. Both affect the whole process, so only a program calls this.
void configure_process(int threads);

}  // namespace shoal::accelerator
