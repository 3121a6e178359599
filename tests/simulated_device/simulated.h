#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

// An accelerator for the tests: LibTorch's PrivateUse1 device on host memory. SHOAL_ACCELERATOR=simulated
// loads it.
//
// It is strict where a GPU is. Operations refuse tensors of mixed devices, and its addresses fault when the
// host reads them. It counts what a GPU would pay for, and at exit appends the counts as a line of JSON to
// the file that SHOAL_SIMULATED_COUNTS names. Its work is done at once, so it cannot find races between
// streams.
namespace shoal::simulated {

inline constexpr at::DeviceType kDeviceType = at::kPrivateUse1;
inline constexpr int kDevices = 8;

// The one that this process may use.
void select_device(int index);
at::Device device();

void count(const std::string& what, int64_t amount = 1);

// Counts a point at which the host would wait for the device.
void synchronize();

int64_t peak_bytes();

// Where the host finds the bytes at a device address. Any other address but null is an error.
void* to_host(const void* address);

// A CPU tensor on the same bytes.
at::Tensor host_view(const at::Tensor& tensor);

// A device tensor with a copy of the values, which is not counted as a transfer.
at::Tensor adopt(const at::Tensor& result);

bool is_pinned(const void* address);
bool is_on_side_stream();

}  // namespace shoal::simulated
