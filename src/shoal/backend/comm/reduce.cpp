#include <array>
#include <functional>
#include <type_traits>

#include "shoal/backend/comm/transport.h"
#include "shoal/core/parallel.h"

namespace shoal::comm {
namespace {

// Blocks are short so that all sources stream together, and of fixed length so that the loops vectorize.
constexpr int64_t kBlock = 64;

// The hardware does not look far enough ahead for lines that are in another core's cache.
constexpr int64_t kPrefetchBytes = 2048;

struct Larger {
  template <typename Value>
  Value operator()(Value kept, Value next) const {
    return next > kept || next != next ? next : kept;
  }
};

template <typename Stored, typename Total, typename Combine>
void fold(std::byte* out, std::span<const std::byte* const> sources, int64_t count, bool prefetch_next) {
  const auto fold_block = [&](int64_t begin, auto length) {
    std::array<Total, kBlock> totals;
    const Stored* first = reinterpret_cast<const Stored*>(sources.front()) + begin;
    for (int64_t i = 0; i < length; ++i) totals[i] = first[i];
    for (const std::byte* source : sources.subspan(1)) {
      const Stored* next = reinterpret_cast<const Stored*>(source) + begin;
      for (int64_t i = 0; i < length; ++i) totals[i] = Combine()(totals[i], static_cast<Total>(next[i]));
    }
    Stored* results = reinterpret_cast<Stored*>(out) + begin;
    for (int64_t i = 0; i < length; ++i) results[i] = totals[i];
  };
  int64_t begin = 0;
  for (; begin + kBlock <= count; begin += kBlock) {
    for (const std::byte* source : sources) {
      for (size_t at = 0; at < kBlock * sizeof(Stored); at += kCacheLine) {
        __builtin_prefetch(source + begin * sizeof(Stored) + kPrefetchBytes + at);
      }
    }
    for (size_t at = 0; prefetch_next && at < kBlock * sizeof(Stored); at += kCacheLine) {
      __builtin_prefetch(out + (count + begin) * sizeof(Stored) + at, 0, 2);
    }
    fold_block(begin, std::integral_constant<int64_t, kBlock>());
  }
  fold_block(begin, count - begin);
}

template <typename Stored, typename Total = Stored>
Reducer fold_for(Reduction reduction) {
  return reduction == Reduction::Sum ? fold<Stored, Total, std::plus<>> : fold<Stored, Total, Larger>;
}

}  // namespace

Reducer reducer_for(c10::ScalarType type, Reduction reduction) {
  switch (type) {
    case c10::kFloat:
      return fold_for<float>(reduction);
    case c10::kDouble:
      return fold_for<double>(reduction);
    case c10::kLong:
      return fold_for<int64_t>(reduction);
    case c10::kBFloat16:
      return fold_for<c10::BFloat16, float>(reduction);
    case c10::kHalf:
      return fold_for<c10::Half, float>(reduction);
    default:
      return nullptr;
  }
}

}  // namespace shoal::comm
