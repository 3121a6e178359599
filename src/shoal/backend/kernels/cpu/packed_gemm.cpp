// Unpacks blocks of a packed matrix for gemm. quantized_panels.h describes how the codes are stored.
#include "shoal/backend/kernels/cpu/packed_gemm.h"

#include <algorithm>

#include "shoal/backend/kernels/cpu/quantized_panels.h"
#include "shoal/core/error.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/packed_gemm.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/gemm_packing-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// Dequantizes one group of a panel. Every step is exact in fp32.
template <Quantization kKind>
class GroupReader {
 public:
  HWY_INLINE GroupReader(const std::byte* block, QuantConfig quant_config)
      : words_(reinterpret_cast<const int32_t*>(block)) {
    const std::byte* scales = block + quant_config.code_bytes() * kPanelColumns;
    const auto* zeros = reinterpret_cast<const uint8_t*>(scales) + 2 * kPanelColumns;
    for (int64_t v = 0; v < kPanelVectors; ++v) {
      scales_[v] = load(Wide(), {const_cast<std::byte*>(scales), DType::Bf16}, v * kLanes);
      zeros_[v] = hn::Set(Wide(), 128.0F);
      if constexpr (kInt4) {
        const Ints parts =
            hn::PromoteTo(WideInts(), hn::LoadU(hn::Rebind<uint8_t, Wide>(), zeros + v * kLanes));
        zeros_[v] = hn::Mul(hn::ConvertTo(Wide(), parts), hn::Set(Wide(), 1 / kZeroParts));
      }
    }
  }

  // Vector v of the outputs' weights for one input of the group.
  HWY_INLINE Vector read(uint32_t input, int64_t v) const {
    const WideInts di;
    const Ints word = hn::LoadU(di, words_ + input / (kInt4 ? 8 : 4) * kPanelColumns + v * kLanes);
    const auto shift = static_cast<int>(input % 4 * 8 + (kInt4 ? input & 4 : 0));
    Ints code = hn::And(hn::ShiftRightSame(word, shift), hn::Set(di, kInt4 ? 0xF : 0xFF));
    // Flipping a signed byte's top bit adds 128 to it.
    if constexpr (!kInt4 && quantized::kInt8Excess == 0) code = hn::Xor(code, hn::Set(di, 128));
    return hn::Mul(hn::Sub(hn::ConvertTo(Wide(), code), zeros_[v]), scales_[v]);
  }

 private:
  static constexpr bool kInt4 = kKind == Quantization::Int4;

  const int32_t* words_;
  Vector scales_[kPanelVectors], zeros_[kPanelVectors];
};

template <Quantization kKind, typename Visit>
HWY_INLINE void visit_codes(const PackedView& view, int64_t output, const Visit& visit) {
  const QuantConfig quant_config{kKind, view.matrix->quant_config->group};
  const int64_t count = view.inputs();
  int64_t within = view.first_input % quant_config.group;
  const auto* block =
      static_cast<const std::byte*>(view.matrix->panel(output, view.first_input - within).data);
  for (int64_t k = 0; k < count; block += quant_config.bytes() * kPanelColumns, within = 0) {
    const GroupReader<kKind> group(block, quant_config);
    for (; within < quant_config.group && k < count; within += 2, k += 2) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kPanelVectors; ++v) {
        visit(k, v * kLanes, group.read(within, v), group.read(within + 1, v));
      }
    }
  }
}

// Calls visit(k, column, even, odd) for the whole stored panel that holds `output`. The two vectors are the
// weights of the view's inputs k and k + 1. If the view lacks the latter, `odd` is finite padding.
template <typename Visit>
HWY_INLINE void visit_panel(const PackedView& view, int64_t output, const Visit& visit) {
  const PackedMatrix& matrix = *view.matrix;
  if (matrix.quant_config) {
    return matrix.quant_config->has_zeros() ? visit_codes<Quantization::Int4>(view, output, visit)
                                            : visit_codes<Quantization::Int8>(view, output, visit);
  }
  const Array values = matrix.panel(output, view.first_input);
  const int64_t count = view.inputs();
  for (int64_t k = 0; k < count; k += 2) {
    for (int64_t column = 0; column < kPanelColumns; column += kLanes) {
      const int64_t at = k * kPanelColumns + column;
      if (matrix.is_paired) {
        const Ints pairs = hn::LoadU(WideInts(), static_cast<const int32_t*>((values + at + column).data));
        visit(k, column, hn::BitCast(Wide(), hn::ShiftLeft<16>(pairs)),
              hn::BitCast(Wide(), hn::And(pairs, hn::Set(WideInts(), ~0xFFFF))));
        continue;
      }
      visit(k, column, load(Wide(), values, at),
            k + 1 < count ? load(Wide(), values, at + kPanelColumns) : hn::Zero(Wide()));
    }
  }
}

// Writes a row of kPanelColumns values for each input. An odd count of inputs is followed by one more row.
template <DType kDType>
void write_rows(const PackedView view, int64_t output, void* to, int64_t stride) {
  const Array rows{to, kDType};
  visit_panel(view, output, [&](int64_t k, int64_t column, Vector even, Vector odd) HWY_ATTR {
    store(even, Wide(), rows, k * stride + column);
    store(odd, Wide(), rows, (k + 1) * stride + column);
  });
}

// Writes a row of kPanelColumns words for each two inputs, with their weights in bf16.
void write_pairs(const PackedView view, float* to) {
  visit_panel(view, view.first_output, [&](int64_t k, int64_t column, Vector even, Vector odd) HWY_ATTR {
    const auto both = hn::Or(narrow_bf16(Wide(), even), hn::ShiftLeft<16>(narrow_bf16(Wide(), odd)));
    hn::StoreU(hn::BitCast(Wide(), both), Wide(), to + k / 2 * kPanelColumns + column);
  });
}

// Returns the view's values in fp32 or bf16, with the outputs contiguous. They are valid until this thread's
// next call.
Matrix dense_copy(const PackedView& view, DType dtype) {
  thread_local Scratch scratch;
  const int64_t skipped = view.first_output % kPanelColumns;
  const int64_t width = round_up(skipped + view.outputs(), kPanelColumns);
  const int64_t stride_floats = spread_stride(width * bytes_of(dtype) / 4);
  const int64_t stride = stride_floats * 4 / bytes_of(dtype);
  const Array values{scratch.floats((view.inputs() + 1) * stride_floats), dtype};
  const auto write = dtype == DType::Bf16 ? write_rows<DType::Bf16> : write_rows<DType::Fp32>;
  for (int64_t column = 0; column < width; column += kPanelColumns) {
    write(view, view.first_output + column, (values + column).data, stride);
  }
  const Matrix by_input{values + skipped, view.inputs(), view.outputs(), stride};
  return view.is_transposed ? by_input : by_input.transposed();
}

// Writes one of gemm's panels, which has `lines` rows of kPanelColumns words.
void unpack_panel(const PackedView& b, bool paired, int64_t lines, float* to) {
  // A stored panel has the layout that the forward product needs, if it begins at the right output.
  if (b.is_transposed && b.first_output % kPanelColumns == 0 && b.columns == kPanelColumns) {
    if (!paired) return write_rows<DType::Fp32>(b, b.first_output, to, kPanelColumns);
    write_pairs(b, to);
    std::fill(to + ceil_div(b.rows, 2) * kPanelColumns, to + lines * kPanelColumns, 0.0F);
    return;
  }
  thread_local Scratch scratch;
  const Matrix values = dense_copy(b, paired ? DType::Bf16 : DType::Fp32);
  const Matrix words = paired ? pair_up(values.transposed(), scratch).transposed() : values;
  if (b.columns < kPanelColumns) std::fill_n(to, lines * kPanelColumns, 0.0F);
  if (words.column_stride != 1) return transpose_into(words, to, kPanelColumns);
  for (int64_t k = 0; k < lines; ++k) std::copy_n(row_of(words, k), b.columns, to + k * kPanelColumns);
}

const float* unpack_panels(const PackedView& b, bool paired, Scratch& scratch) {
  ensure(b.matrix->panel_width == kPanelColumns && b.matrix->outliers == nullptr,
         "the weights are compressed, or were packed for another instruction set");
  const int64_t lines = paired ? round_up(ceil_div(b.rows, 2), PairMultiplier::kPairsAtOnce) : b.rows;
  // The last panel may be followed by the extra row of write_rows.
  float* panels = scratch.floats(round_up(b.columns, kPanelColumns) * lines + kPanelColumns);
  for (int64_t column = 0; column < b.columns; column += kPanelColumns) {
    unpack_panel(b.block(0, column, b.rows, std::min(kPanelColumns, b.columns - column)), paired, lines,
                 panels + column * lines);
  }
  return panels;
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(unpack_panels);

const float* unpack_panels(const PackedView& b, bool paired, Scratch& scratch) {
  return HWY_DYNAMIC_DISPATCH(unpack_panels)(b, paired, scratch);
}

}  // namespace shoal::kernels
#endif
