// Measures what this machine's cores can do together: arithmetic from registers, and memory traffic. Each
// figure is the best of several tries, per second.
#include <sys/mman.h>

#include <algorithm>
#include <iostream>
#include <span>

#include "shoal/core/error.h"
#include "shoal/core/json.h"
#include "shoal/core/parallel.h"
#include "shoal/core/resources.h"
#include "shoal/core/stopwatch.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "native/limits.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/byte_dot-inl.h"
#include "shoal/backend/kernels/cpu/micro_tile-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// Makes the compiler compute a value, and forget what it is.
template <typename V>
HWY_INLINE void conceal(V& value) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4
  asm volatile("" : "+v"(value.raw));
#elif HWY_TARGET == HWY_NEON
  asm volatile("" : "+w"(value.raw));
#else
  asm volatile("" : "+m"(value));
#endif
}

// The highest rate at which all threads together do `amount` each.
double best_rate(double amount, const std::function<void(int64_t thread)>& work) {
  double best = 0;
  for (int attempt = 0; attempt < 7; ++attempt) {
    Stopwatch watch;
    parallel_for(thread_count(), work);
    best = std::max(best, amount * thread_count() / watch.lap());
  }
  return best;
}

// `add` does `products` multiply-adds in each lane.
template <typename V, typename Add>
double operations(V start, int products, const Add& add) {
  constexpr int64_t kRounds = 4'000'000, kSums = kStripRows * kPanelVectors;
  return best_rate(2.0 * products * kLanes * kSums * kRounds, [&](int64_t /*thread*/) HWY_ATTR {
    V factor = start, sums[kSums];
    std::fill_n(sums, kSums, start);
    for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 32
      for (V& sum : sums) {
        conceal(factor);
        sum = add(sum, factor);
        conceal(sum);
      }
    }
  });
}

template <Quantization kKind>
double byte_operations() {
  const Ints start = hn::Set(WideInts(), 0x01020304);
  if (has_dot_instruction()) {
    return operations(start, 4, [](Ints sum, Ints x) HWY_ATTR { return FusedDot<kKind>::add(sum, x, x); });
  }
  return operations(start, 4, [](Ints sum, Ints x) HWY_ATTR { return BasicDot<kKind>::add(sum, x, x); });
}

// Where there are no such instructions, bf16 is widened.
double bf16_operations(double fp32) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if (__builtin_cpu_supports("avx512bf16")) {
    return operations(hn::Set(Wide(), 1.1F), 2, [](Vector sum, Vector x) HWY_ATTR {
      asm("vdpbf16ps %1, %1, %0" : "+v"(sum.raw) : "v"(x.raw));
      return sum;
    });
  }
#endif
  return fp32;
}

// Bytes read, and written back if kWrites, by threads that each walk kRuns runs side by side.
template <bool kWrites, int64_t kRuns>
double traffic(std::span<float> memory) {
  constexpr int64_t kStagger = 17 * kCacheLine / sizeof(float);
  const int64_t distance = std::ssize(memory) / (thread_count() * kRuns * 1024) * 1024 - 1024 + kStagger;
  return best_rate((kWrites ? 8.0 : 4.0) * kRuns * distance, [&](int64_t thread) HWY_ATTR {
    float* first = memory.data() + thread * kRuns * distance;
    for (int64_t i = 0; i < distance; i += kLanes) {
#pragma GCC unroll 8
      for (int64_t run = 0; run < kRuns; ++run) {
        Vector value = hn::Load(Wide(), first + run * distance + i);
        conceal(value);
        if (kWrites) hn::Store(value, Wide(), first + run * distance + i);
      }
    }
  });
}

template <bool kWrites>
double best_traffic(std::span<float> memory) {
  return std::max({traffic<kWrites, 1>(memory), traffic<kWrites, 2>(memory), traffic<kWrites, 4>(memory),
                   traffic<kWrites, 8>(memory)});
}

Json measure(std::span<float> memory) {
  const double fp32 = operations(hn::Set(Wide(), 1e-3F), 1,
                                 [](Vector sum, Vector x) HWY_ATTR { return hn::MulAdd(x, x, sum); });
  return {{"fp32", fp32},
          {"bf16", bf16_operations(fp32)},
          {"int8", byte_operations<Quantization::Int8>()},
          {"int4", byte_operations<Quantization::Int4>()},
          {"read", best_traffic<false>(memory)},
          {"update", best_traffic<true>(memory)}};
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {
namespace {

HWY_EXPORT(measure);

Json measure_limits() {
  constexpr size_t kBytes = size_t{2} << 30;  // Far more than any cache holds.
  void* base = ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ensure(base != MAP_FAILED, "cannot map 2 GiB: ", errno_text());
  ::madvise(base, kBytes, MADV_HUGEPAGE);
  const std::span memory(static_cast<float*>(base), kBytes / sizeof(float));
  std::ranges::fill(memory, 1.0F);
  set_thread_count(threads_for_rank({}));
  return HWY_DYNAMIC_DISPATCH(measure)(memory);
}

}  // namespace
}  // namespace shoal::kernels

int main() {
  try {
    std::cout << shoal::kernels::measure_limits() << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
#endif
