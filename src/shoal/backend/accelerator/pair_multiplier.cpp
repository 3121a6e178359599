#include "shoal/backend/accelerator/pair_multiplier.h"

#include <ATen/native/CPUBlas.h>

#include <vector>

#include "shoal/backend/kernels/cpu/packed_matrix.h"

namespace shoal::accelerator {
namespace {

// oneDNN generates and caches a kernel for each shape. Fixing the rows and columns keeps the shapes few.
class OneDnnMultiplier final : public kernels::PairMultiplier {
 public:
  void multiply(const void* a, int64_t a_stride, const void* b, int64_t pairs, float* out) const override {
    at::native::cpublas::brgemm(kRows, kColumns, 2 * pairs, 2 * a_stride, kColumns, kColumns, /*add_C=*/false,
                                static_cast<const at::BFloat16*>(a), static_cast<const at::BFloat16*>(b),
                                out);
  }

  void release() const override { at::native::cpublas::brgemm_release(); }

  // LibTorch throws if it was built without brgemm or is not allowed to use it.
  bool works() const {
    std::vector<float> zeros(kPairsAtOnce * kColumns), out(kRows * kColumns);
    try {
      multiply(zeros.data(), kPairsAtOnce, zeros.data(), kPairsAtOnce, out.data());
    } catch (const std::exception&) {
      return false;
    }
    release();
    return true;
  }
};

// Every CPU with AMX also has AVX-512 BF16.
bool has_bf16_instructions() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace

const kernels::PairMultiplier* one_dnn_multiplier() {
  static const OneDnnMultiplier multiplier;
  static const bool usable = has_bf16_instructions() && multiplier.works();
  return usable ? &multiplier : nullptr;
}

const kernels::PairMultiplier* pair_multiplier() {
  const bool fits = kernels::panel_width() == kernels::PairMultiplier::kColumns;
  return fits && !kernels::has_paired_kernels() ? one_dnn_multiplier() : nullptr;
}

bool multiplies_bf16() { return kernels::has_paired_kernels() || pair_multiplier() != nullptr; }

}  // namespace shoal::accelerator
