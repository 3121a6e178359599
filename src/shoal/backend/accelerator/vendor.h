#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <string>
#include <vector>

#include "shoal/backend/kernels/common/kernel_set.h"
#include "shoal/core/dtype.h"

namespace shoal::accelerator {

// What ATen can do quickly on a device.
struct DeviceCapabilities {
  std::vector<DType> dtypes = {DType::Fp32, DType::Fp16, DType::Bf16};
  bool mm_fp32_output = false;   // mm of 16-bit matrices with an fp32 result.
  bool flash_attention = false;  // _flash_attention_forward and its backward, on ragged 16-bit batches.
  bool grouped_mm = false;       // _grouped_mm in bf16, without reading its offsets on the host.
};

// In bytes.
struct DeviceMemory {
  int64_t total = 0;
  int64_t available = 0;  // To this process, counting what its allocator holds unused.
  int64_t peak = 0;       // Of this process's tensors.
};

// All that differs between kinds of GPU. Streams, events and pinned memory come through LibTorch's own
// device-generic interfaces, which the vendor's library fills in when it loads.
//
// A vendor lives in the module lib/libshoal_NAME.so, which exports `Vendor* shoal_vendor()`. A module holds
// its own copy of any Shoal code that it links, so it must not rely on that code's static state.
class Vendor {
 public:
  virtual ~Vendor() = default;

  virtual at::DeviceType device_type() const = 0;

  // The names of the usable devices. If there are none, an InputError gives the reason and the remedy.
  virtual std::vector<std::string> devices() const = 0;

  // Makes one of them this process's. Once, before the rest is used.
  virtual void select(int index) = 0;

  virtual DeviceCapabilities capabilities() const = 0;
  virtual DeviceMemory memory() const = 0;
  virtual const kernels::GpuKernelSet& kernels() const = 0;

  // Host memory for a long life. LibTorch's own rounds the size up to a power of two.
  virtual at::Tensor pinned_bytes(int64_t count) const {
    return at::empty({count}, at::dtype(at::kByte).pinned_memory(true));
  }
};

}  // namespace shoal::accelerator
