#pragma once

// CUDA must be told which functions run on the device. SYCL and the host need no mark.
#ifdef __CUDACC__
#define SHOAL_DEVICE __device__
#define SHOAL_HOST_DEVICE __host__ __device__
#else
#define SHOAL_DEVICE
#define SHOAL_HOST_DEVICE
#endif

// A GPU keeps an array in registers only if the loops over it are unrolled.
#if defined(__CUDA_ARCH__) || defined(__SYCL_DEVICE_ONLY__)
#define SHOAL_UNROLL _Pragma("unroll")
#else
#define SHOAL_UNROLL
#endif
