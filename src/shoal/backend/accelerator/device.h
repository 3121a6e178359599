#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/tensor.h>

#include <optional>

#include "shoal/backend/accelerator/vendor.h"
#include "shoal/core/module.h"

namespace shoal::accelerator {

// Where this rank computes: the CPU, or the GPU of its local rank. The first call loads the vendor's module,
// and throws an InputError if the GPU that is visible or was asked for cannot be used.
at::Device device();

// Such as "cuda:1 (NVIDIA H100)".
std::string describe_device();

// Those of the device, or nothing on the CPU.
const Module* vendor_module();
std::optional<DeviceMemory> device_memory();

// An InputError unless the device can compute in it.
void require_support(DType dtype);

at::ScalarType scalar_type(DType dtype);
DType dtype_of(const at::Tensor& tensor);

// Options for a tensor on this rank's device.
at::TensorOptions options(DType dtype);

// Host memory that the GPU, which there must be, copies without staging. It is slow to make and to free.
at::Tensor pinned_bytes(int64_t count);

// Sends host values to the device by way of pinned memory, without waiting for the work that is queued there.
at::Tensor upload(const at::Tensor& values);

template <typename Number>
at::Tensor upload(const std::vector<Number>& values) {
  return upload(at::tensor(values, c10::CppTypeToScalarType<Number>::value));
}

// What is tuned for a tensor's device. Where these give nothing, operations take their plain forms, which run
// anywhere. SHOAL_KERNELS=plain forces those.
const kernels::KernelSet* kernels_for(const at::Tensor& tensor);
bool has_cpu_kernels(const at::Tensor& tensor);  // All of kernels/cpu, which has more than that set.
const DeviceCapabilities* capabilities_for(const at::Tensor& tensor);
const kernels::GpuKernelSet* gpu_kernels();

// Overrides SHOAL_KERNELS, so that a test can compare the two forms.
void force_plain_forms(bool forced);

// Sets what the whole process shares: threads, the CPU allocator and TF32. So only a program calls this.
void configure_process(int threads);

}  // namespace shoal::accelerator
