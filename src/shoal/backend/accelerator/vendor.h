#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <string>
#include <vector>

#include "shoal/backend/kernels/common/kernel_set.h"
#include "shoal/core/dtype.h"

namespace shoal::accelerator {

// The dtypes and fast ATen operators that a device supports.
struct DeviceCapabilities {
  std::vector<DType> dtypes = {DType::Fp32, DType::Fp16, DType::Bf16};
  bool mm_fp32_output = false;   // mm of 16-bit matrices with an fp32 result.
  bool flash_attention = false;  // _flash_attention_forward and its backward, on ragged 16-bit batches.
  bool grouped_mm = false;       // _grouped_mm in bf16, without reading its offsets on the host.
};

// All sizes are in bytes.
struct DeviceMemory {
  int64_t total = 0;
  int64_t available = 0;  // Includes what this process's allocator has cached.
  int64_t peak = 0;       // The most that this process's tensors have used.
};

// Everything that differs between kinds of GPU. Streams, events and pinned memory come through LibTorch's
// device-generic interfaces, which the vendor's library implements.
//
// A vendor lives in the module lib/libshoal_NAME.so, which exports `Vendor* shoal_vendor()`. A module holds
// its own copy of any Shoal code that it links, so it must not rely on that code's static state.
class Vendor {
 public:
  virtual ~Vendor() = default;

  virtual at::DeviceType device_type() const = 0;

  // Returns the usable devices' names. If there are none, it throws an InputError with the reason and remedy.
  virtual std::vector<std::string> devices() const = 0;

  // Selects this process's device. It is called once, before any method below.
  virtual void select(int index) = 0;

  virtual DeviceCapabilities capabilities() const = 0;
  virtual DeviceMemory memory() const = 0;
  virtual const kernels::GpuKernelSet& kernels() const = 0;

  // Allocates long-lived pinned memory. Override it to avoid LibTorch's rounding up to a power of two.
  virtual at::Tensor pinned_bytes(int64_t count) const {
    return at::empty({count}, at::dtype(at::kByte).pinned_memory(true));
  }
};

}  // namespace shoal::accelerator
