#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <limits>

#include "shoal/backend/kernels/cuda/kernels.h"
#include "shoal/backend/kernels/gpu/launched_kernels.h"
#include "shoal/core/error.h"

namespace shoal::kernels {
namespace {

constexpr int kWarpLanes = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;

struct ThreadBlock : gpu::WorkItem {
  __device__ void barrier() const { __syncthreads(); }

  __device__ float subgroup_sum(float value) const {
    SHOAL_UNROLL
    for (int bit = kWarpLanes / 2; bit > 0; bit /= 2) value += __shfl_xor_sync(kWholeWarp, value, bit);
    return value;
  }

  __device__ float subgroup_max(float value) const {
    SHOAL_UNROLL
    for (int bit = kWarpLanes / 2; bit > 0; bit /= 2) {
      value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, bit));
    }
    return value;
  }

  __device__ static float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
  __device__ static float from_fp16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  __device__ static float from_bf16(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }
  __device__ static uint16_t to_fp16(float value) { return __half_as_ushort(__float2half_rn(value)); }
  __device__ static uint16_t to_bf16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }
};

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kItems)
    run(const __grid_constant__ Kernel kernel, int64_t first_group) {
  static_assert(Kernel::kItems % kWarpLanes == 0);
  __shared__ typename Kernel::Local local;
  const int item = threadIdx.x;
  kernel(ThreadBlock{{.index = first_group + blockIdx.x,
                      .item = item,
                      .items = Kernel::kItems,
                      .subgroup = item / kWarpLanes,
                      .subgroups = Kernel::kItems / kWarpLanes,
                      .lane = item % kWarpLanes,
                      .lanes = kWarpLanes}},
         local);
}

struct CudaLauncher {
  static constexpr int64_t kMaxGroups = std::numeric_limits<int32_t>::max();

  template <typename Kernel>
  static void launch(void* stream, Kernel kernel, int64_t first_group, int64_t groups) {
    void* arguments[] = {&kernel, &first_group};
    const cudaError_t status = cudaLaunchKernel(run<Kernel>, dim3(groups), dim3(Kernel::kItems), arguments, 0,
                                                static_cast<cudaStream_t>(stream));
    if (status == cudaSuccess) return;
    cudaGetLastError();  // Clears the error, which LibTorch would otherwise report again.
    fail("a CUDA kernel did not start: ", cudaGetErrorString(status));
  }
};

}  // namespace

std::unique_ptr<GpuKernelSet> make_cuda_kernels(DeviceHooks hooks) {
  return std::make_unique<gpu::LaunchedKernels<CudaLauncher>>(hooks);
}

}  // namespace shoal::kernels
