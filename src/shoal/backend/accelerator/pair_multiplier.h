#pragma once

#include "shoal/backend/kernels/cpu/gemm.h"

namespace shoal::accelerator {

// Returns the bf16 matmul micro-kernel of LibTorch's oneDNN, which uses AMX or else AVX-512 BF16. Returns
// null on a CPU with neither, or if ONEDNN_MAX_CPU_ISA rules them out.
const kernels::PairMultiplier* pair_multiplier();

}  // namespace shoal::accelerator
