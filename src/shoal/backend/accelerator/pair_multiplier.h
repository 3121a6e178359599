#pragma once

#include "shoal/backend/kernels/cpu/gemm.h"

namespace shoal::accelerator {

// oneDNN's bf16 products, from within LibTorch. They use AMX where there is one, and else AVX-512's bf16
// instructions. Null on a CPU with neither, or if ONEDNN_MAX_CPU_ISA rules them out.
const kernels::PairMultiplier* pair_multiplier();

}  // namespace shoal::accelerator
