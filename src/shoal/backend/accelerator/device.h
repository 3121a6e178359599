#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/tensor.h>

#include <optional>

#include "shoal/backend/accelerator/vendor.h"
#include "shoal/core/module.h"

namespace shoal::accelerator {

// Returns this rank's device: the CPU, or the GPU of its local rank. The first call loads the vendor's
// module, and throws an InputError if the chosen GPU cannot be used.
at::Device device();

// Returns text such as "cuda:1 (NVIDIA H100)".
std::string describe_device();

// Both return nothing on the CPU.
const Module* vendor_module();
std::optional<DeviceMemory> device_memory();

// Throws an InputError unless the device can compute in `dtype`.
void require_support(DType dtype);

at::ScalarType scalar_type(DType dtype);
DType dtype_of(const at::Tensor& tensor);

// Returns the options for a tensor on this rank's device.
at::TensorOptions options(DType dtype);

// Allocates pinned host memory, which is slow to allocate and to free. The device must be a GPU.
at::Tensor pinned_bytes(int64_t count);

// Copies host values to the device through pinned memory, without waiting for the work that is queued there.
at::Tensor upload(const at::Tensor& values);

template <typename Number>
at::Tensor upload(const std::vector<Number>& values) {
  return upload(at::tensor(values, c10::CppTypeToScalarType<Number>::value));
}

// These select the tuned kernels for a tensor's device. When they return null or false, an operation uses its
// plain form, which is written in ATen and runs anywhere. SHOAL_KERNELS=plain forces that.
const kernels::KernelSet* kernels_for(const at::Tensor& tensor);
bool has_cpu_kernels(const at::Tensor& tensor);  // Also covers CPU kernels outside KernelSet.
const DeviceCapabilities* capabilities_for(const at::Tensor& tensor);
const kernels::GpuKernelSet* gpu_kernels();

// Overrides SHOAL_KERNELS, so that a test can compare the two forms.
void force_plain_forms(bool forced);

// Sets process-wide state: the thread count, the CPU allocator and TF32. Only entry points call it.
void configure_process(int threads);

}  // namespace shoal::accelerator
