// Writes the format that compressed_panels-inl.h describes.
#include <algorithm>
#include <atomic>
#include <limits>
#include <vector>

#include "shoal/backend/kernels/cpu/packed_matrix.h"
#include "shoal/backend/kernels/cpu/scratch.h"
#include "shoal/core/parallel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/compressed_panels.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/compressed_panels-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

bool compresses() { return SHOAL_COMPRESSES; }

#if SHOAL_COMPRESSES
constexpr uint16_t kExponentBits = 0x7F80;

// Returns a panel's values as pairs of bf16, or null if that would round one. They are valid until this
// thread's next call.
const uint16_t* exact_pairs(Array panel, int64_t count) {
  thread_local Scratch scratch;
  auto* pairs = reinterpret_cast<uint16_t*>(scratch.floats(count / 2));
  const hn::RebindToUnsigned<Wide> d;
  auto all_bits = hn::Zero(d);
  with_dtype(panel.dtype, [&](auto dtype) HWY_ATTR {
    for (int64_t i = 0; i < count; i += kHalfLanes) {
      const auto low = hn::BitCast(d, load(Wide(), {panel.data, dtype()}, i));
      const auto high = hn::BitCast(d, load(Wide(), {panel.data, dtype()}, i + kLanes));
      all_bits = hn::Or(all_bits, hn::Or(low, high));
      hn::Store(hn::BitCast(WideHalves(), hn::Or(hn::ShiftRight<16>(low), high)), WideHalves(), pairs + i);
    }
  });
  return hn::AllTrue(d, hn::Eq(hn::ShiftLeft<16>(all_bits), hn::Zero(d))) ? pairs : nullptr;
}

void choose_bases(const uint16_t* values, int64_t inputs, uint16_t* bases) {
  const WideHalves d;
  const Halves widest_range = hn::Set(d, 15 << 7);
  for (int64_t column = 0; column < kPanelColumns; column += kHalfLanes) {
    Halves largest = widest_range;
    for (int64_t k = 0; k < inputs; ++k) {
      largest =
          hn::Max(largest, move_bits<0>(hn::LoadU(d, values + k * kPanelColumns + column), kExponentBits));
    }
    hn::StoreU(hn::Sub(largest, widest_range), d, bases + column);
  }
}

// Returns whether the group has outliers, whose codes are meaningless.
HWY_INLINE bool compress_group(const uint16_t* values, const uint16_t* bases, uint16_t* to) {
  const WideHalves d;
  const Halves base = hn::LoadU(d, bases);
  Halves shortfall = hn::Zero(d);
  const auto code = [&](int64_t k) HWY_ATTR {
    const Halves value = hn::LoadU(d, values + k * kPanelColumns);
    shortfall = hn::Or(shortfall, hn::SaturatedSub(base, move_bits<0>(value, kExponentBits)));
    return move_bits<0>(hn::Sub(value, base), kCodeBits);
  };
  const Halves fourth = code(3);
  const Halves gaps[3] = {move_bits<4>(fourth, 0x7800), move_bits<8>(fourth, 0x7800),
                          hn::Or(move_bits<11>(fourth, 0x3800), move_bits<-1>(fourth, 0x4000))};
  for (int64_t k = 0; k < 3; ++k) hn::StoreU(hn::Or(code(k), gaps[k]), d, to + k * kHalfLanes);
  return !hn::AllTrue(d, hn::Eq(shortfall, hn::Zero(d)));
}

// Appends the panel's outliers. Returns false if it cannot be compressed.
bool compress_panel(Array from, int64_t inputs, uint16_t* to, std::vector<Outliers::Entry>& outliers) {
  const uint16_t* pairs = exact_pairs(from, inputs * kPanelColumns);
  if (pairs == nullptr) return false;
  choose_bases(pairs, inputs, to);
  for (int64_t group = 0; group < inputs / kCompressedGroup * kVectorPairs; ++group) {
    const int64_t column = group % kVectorPairs * kHalfLanes;
    const uint16_t* values = pairs + group / kVectorPairs * kCompressedGroup * kPanelColumns + column;
    const uint16_t* bases = to + column;
    if (!compress_group(values, bases, to + kPanelColumns + group * 3 * kHalfLanes)) continue;
    for (int64_t i = 0; i < kCompressedGroup * kHalfLanes; ++i) {
      const uint16_t bits = values[i / kHalfLanes * kPanelColumns + i % kHalfLanes];
      if ((bits & kExponentBits) >= bases[i % kHalfLanes]) continue;
      outliers.push_back({static_cast<uint32_t>(group), static_cast<uint16_t>(i), bits});
    }
  }
  outliers.push_back({std::numeric_limits<uint32_t>::max(), 0, 0});
  return true;
}
#else
bool compress_panel(Array /*from*/, int64_t /*inputs*/, uint16_t* /*to*/,
                    std::vector<Outliers::Entry>& /*outliers*/) {
  return false;
}
#endif

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(compresses);
HWY_EXPORT(compress_panel);

std::optional<int64_t> compressed_bytes(const PackedMatrix& matrix) {
  if (matrix.quant_config || matrix.is_paired || matrix.outliers != nullptr ||
      matrix.inputs % kCompressedGroup != 0 || !HWY_DYNAMIC_DISPATCH(compresses)()) {
    return std::nullopt;
  }
  return matrix.panels() * matrix.compressed_bytes_before(matrix.inputs);
}

std::optional<Outliers> compress(const PackedMatrix& matrix, std::byte* to) {
  // Trained weights have far fewer. A pruned matrix has more, since its zeros are outliers.
  const int64_t most_outliers = matrix.panels() + matrix.outputs * matrix.inputs / 512;
  std::vector<std::vector<Outliers::Entry>> lists(matrix.panels());
  std::atomic<int64_t> count = 0;
  const int64_t panel_bytes = matrix.compressed_bytes_before(matrix.inputs);
  // Each task fills about one huge page, as in pack_rows.
  const int64_t task_panels =
      std::min(ceil_div(2 << 20, panel_bytes), ceil_div(matrix.panels(), thread_count()));
  parallel_blocks(matrix.panels(), task_panels, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end && count <= most_outliers; ++panel) {
      const bool is_exact = HWY_DYNAMIC_DISPATCH(compress_panel)(
          matrix.panel(panel * matrix.panel_width), matrix.inputs,
          reinterpret_cast<uint16_t*>(to + panel * panel_bytes), lists[panel]);
      count += is_exact ? std::ssize(lists[panel]) : most_outliers + 1;
    }
  });
  if (count > most_outliers) return std::nullopt;
  Outliers outliers;
  outliers.entries.reserve(count);
  for (const std::vector<Outliers::Entry>& list : lists) {
    outliers.first_of_panel.push_back(std::ssize(outliers.entries));
    outliers.entries.insert(outliers.entries.end(), list.begin(), list.end());
  }
  return outliers;
}

}  // namespace shoal::kernels
#endif
