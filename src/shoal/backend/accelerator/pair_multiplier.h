#pragma once

#include "shoal/backend/kernels/cpu/gemm.h"

namespace shoal::accelerator {

// Returns the bf16 matmul micro-kernel of LibTorch's oneDNN, which uses AMX or else AVX-512 BF16. Returns
// null on a CPU with neither, or if ONEDNN_MAX_CPU_ISA rules them out.
const kernels::PairMultiplier* one_dnn_multiplier();

// The same, but null too where Shoal's own kernels are faster, or a narrower instruction set was forced.
const kernels::PairMultiplier* pair_multiplier();

// Whether a Product that is `in_bf16` does round its operands on this CPU.
bool multiplies_bf16();

}  // namespace shoal::accelerator
