// Quantizes weights and activations. For weights, every rounding matches backend/ops/quantized_rows.cpp, so
// that all devices get the same codes.
#include <algorithm>
#include <bit>
#include <cstring>

#include "shoal/backend/kernels/cpu/quantized_panels.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shoal/backend/kernels/cpu/quantized_rounding.cpp"
#include <hwy/foreach_target.h>
#include "shoal/backend/kernels/cpu/micro_tile-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector all(float value) { return hn::Set(Wide(), value); }

HWY_INLINE Vector round_within(Vector value, float least, float most) {
  return hn::Round(hn::Min(hn::Max(value, all(least)), all(most)));
}

HWY_INLINE Vector round_to_bf16(Vector value) {
  return hn::BitCast(Wide(), hn::ShiftLeft<16>(narrow_bf16(Wide(), value)));
}

// One group of inputs, for as many outputs as a vector has lanes.
struct GroupWeights {
  const float* first;
  int64_t size;

  HWY_INLINE Vector operator[](int64_t input) const {
    return hn::Load(Wide(), first + input * kPanelColumns);
  }
};

struct Range {
  Vector low, high;  // Zero lies between them.
  Vector nan_flag;   // NaN if a weight is not finite, and otherwise zero.
};

HWY_INLINE Range range_of(const GroupWeights& weights) {
  Range range{all(0), all(0), all(0)};
  for (int64_t k = 0; k < weights.size; ++k) {
    range = {hn::Min(range.low, weights[k]), hn::Max(range.high, weights[k]),
             hn::Add(range.nan_flag, hn::Mul(weights[k], all(0)))};
  }
  return range;
}

// weight = scale * (code - zero).
struct Line {
  Vector scale, zero;
};

HWY_INLINE Line fit_int8(const GroupWeights& weights) {
  const Range range = range_of(weights);
  const Vector largest = hn::Max(hn::Max(range.high, hn::Neg(range.low)), all(kLeastRange));
  return {round_to_bf16(hn::Add(hn::Mul(largest, all(1.0F / 127)), range.nan_flag)), all(0)};
}

HWY_INLINE Line fit_int4(const GroupWeights& weights) {
  const Range range = range_of(weights);
  const Vector unit = hn::Mul(hn::Max(hn::Sub(range.high, range.low), all(kLeastRange)), all(1 / kFitGrid));
  const Vector per_unit = hn::Div(all(1), unit);
  const Vector count = all(weights.size + 2 * kEndWeight);
  Vector points[kUsualGroup];
  Vector point_sum = all(kEndWeight * kFitGrid);
  for (int64_t k = 0; k < weights.size; ++k) {
    points[k] = hn::Round(hn::Mul(hn::Sub(weights[k], range.low), per_unit));
    point_sum = hn::Add(point_sum, points[k]);
  }
  // point = slope * code + offset.
  Vector slope = all(kFitGrid / 15), offset = all(0);
  for (int round = 0; round < kFitRounds; ++round) {
    const Vector per_slope = hn::Div(all(1), slope);
    Vector sum = all(kEndWeight * 15), squares = all(kEndWeight * 15 * 15);
    Vector products = all(kEndWeight * 15 * kFitGrid);
    for (int64_t k = 0; k < weights.size; ++k) {
      const Vector code = round_within(hn::Mul(hn::Sub(points[k], offset), per_slope), 0, 15);
      sum = hn::Add(sum, code);
      squares = hn::MulAdd(code, code, squares);
      products = hn::MulAdd(code, points[k], products);
    }
    slope = hn::Div(hn::NegMulAdd(sum, point_sum, hn::Mul(count, products)),
                    hn::NegMulAdd(sum, sum, hn::Mul(count, squares)));
    offset = hn::Div(hn::Sub(point_sum, hn::Mul(slope, sum)), count);
  }
  const Vector scale = round_to_bf16(hn::Add(hn::Mul(slope, unit), range.nan_flag));
  const Vector zero = hn::Div(hn::Add(range.low, hn::Mul(offset, unit)), scale);
  return {scale, hn::Mul(round_within(hn::Mul(zero, all(-kZeroParts)), 0, 255), all(1 / kZeroParts))};
}

// One block of a panel, sized for the largest format.
struct Block {
  HWY_ALIGN int32_t words[kUsualGroup / 4][kPanelColumns];
  HWY_ALIGN uint16_t scales[kPanelColumns];
  HWY_ALIGN uint8_t zeros[kPanelColumns];
};

// Where an input's code lies in its word.
constexpr int shift_of(int64_t input_in_word) { return input_in_word % 4 * 8 + input_in_word / 4 * 4; }

template <Quantization kKind>
HWY_INLINE void encode(const GroupWeights& weights, int64_t column, Block& block) {
  constexpr bool kInt4 = kKind == Quantization::Int4;
  constexpr int64_t kPerWord = kInt4 ? 8 : 4;
  const WideInts di;
  const Line line = kInt4 ? fit_int4(weights) : fit_int8(weights);
  const Vector per_scale = hn::Div(all(1), line.scale);
  for (int64_t k = 0; k < weights.size; k += kPerWord) {
    Ints word = hn::Zero(di);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kPerWord; ++i) {
      const Vector exact = hn::Add(hn::Mul(weights[k + i], per_scale), line.zero);
      const Ints code = hn::NearestInt(kInt4 ? round_within(exact, 0, 15) : round_within(exact, -127, 127));
      const Ints bits =
          kInt4 ? code : hn::And(hn::Add(code, hn::Set(di, quantized::kInt8Excess)), hn::Set(di, 0xFF));
      word = hn::Or(word, hn::ShiftLeftSame(bits, shift_of(i)));
    }
    hn::Store(word, di, &block.words[k / kPerWord][column]);
  }
  store(line.scale, Wide(), {block.scales, DType::Bf16}, column);
  const hn::Rebind<uint8_t, Wide> bytes;
  hn::StoreU(hn::DemoteTo(bytes, hn::NearestInt(hn::Mul(line.zero, all(kZeroParts)))), bytes,
             block.zeros + column);
}

// Copies some columns of the block into the panel at `to`, and returns the address of the next block.
std::byte* copy_columns(const Block& block, QuantConfig quant_config, int64_t column, int64_t count,
                        std::byte* to) {
  const auto copy = [&](const auto& line) {
    std::memcpy(to + column * sizeof(line[0]), line + column, count * sizeof(line[0]));
    to += sizeof(line);
  };
  for (int64_t word = 0; word < quant_config.code_bytes() / 4; ++word) copy(block.words[word]);
  copy(block.scales);
  if (quant_config.has_zeros()) copy(block.zeros);
  return to;
}

void pack_quantized_panel(const Matrix& rows, int64_t first, const PackedMatrix& matrix) {
  const QuantConfig quant_config = *matrix.quant_config;
  const int64_t skipped = first % kPanelColumns;
  auto* to = static_cast<std::byte*>(matrix.panel(first).data);
  HWY_ALIGN float lines[kUsualGroup * kPanelColumns] = {};
  Block block;
  for (int64_t input = 0; input < rows.columns; input += quant_config.group) {
    const Matrix part =
        rows.block(0, input, rows.rows, std::min(quant_config.group, rows.columns - input)).transposed();
    if (part.column_stride != 1) {
      transpose_into(part, lines + skipped, kPanelColumns);
    } else {
      for (int64_t k = 0; k < part.rows; ++k) {
        convert(part.at(k), {lines + k * kPanelColumns + skipped}, part.columns);
      }
    }
    std::fill(lines + part.rows * kPanelColumns, lines + quant_config.group * kPanelColumns, 0.0F);
    for (int64_t column = 0; column < kPanelColumns; column += kLanes) {
      const GroupWeights weights{lines + column, quant_config.group};
      quant_config.kind == Quantization::Int4 ? encode<Quantization::Int4>(weights, column, block)
                                              : encode<Quantization::Int8>(weights, column, block);
    }
    to = copy_columns(block, quant_config, skipped, rows.rows, to);
  }
}

// Lanes 2k and 2k + 1 both receive the sum of those two inputs.
HWY_INLINE Vector pair_sums(const float* x, int64_t i) {
#if HWY_TARGET == HWY_SCALAR
  return all(x[i] + x[i ^ 1]);
#else
  const Vector values = hn::LoadU(Wide(), x + i);
  return hn::Add(values, hn::Reverse2(Wide(), values));
#endif
}

template <int64_t kGroup>
HWY_INLINE void round_group(const float* x, Quantization weights, float* rounded) {
  const WideInts di;
  const hn::Rebind<int8_t, Wide> bytes;
  // Magnitudes are compared as integers, where NaN is the largest. A NaN thus reaches the scale and the
  // result.
  Ints bits = hn::Zero(di);
  for (int64_t i = 0; i < kGroup; i += kLanes) {
    bits = hn::Max(bits, hn::BitCast(di, hn::Abs(hn::LoadU(Wide(), x + i))));
    if (weights == Quantization::Int8) bits = hn::Max(bits, hn::BitCast(di, hn::Abs(pair_sums(x, i))));
  }
  const auto largest = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(di, bits)));
  const Vector factor = all(127 / std::max(largest, kLeastRange));
  Ints sum = hn::Zero(di);
  for (int64_t i = 0; i < kGroup; i += kLanes) {
    const Ints codes = hn::NearestInt(hn::Mul(hn::LoadU(Wide(), x + i), factor));
    sum = hn::Add(sum, codes);
    hn::StoreU(hn::DemoteTo(bytes, codes), bytes, reinterpret_cast<int8_t*>(rounded) + i);
  }
  rounded[kGroup / 4] = largest * (1.0F / 127);
  const int32_t total = hn::GetLane(hn::SumOfLanes(di, sum));
  // The product is unsigned so that it may overflow, since the codes of a NaN can be anything.
  const uint32_t word = weights == Quantization::Int8 ? static_cast<uint32_t>(total) * -quantized::kInt8Excess
                                                      : std::bit_cast<uint32_t>(static_cast<float>(total));
  std::memcpy(rounded + kGroup / 4 + 1, &word, sizeof(word));
}

template <int64_t kGroup>
void round_groups(const float* x, int64_t inputs, Quantization weights, float* rounded) {
  for (; inputs >= kGroup;
       inputs -= kGroup, x += kGroup, rounded += quantized::rounded_group_floats(kGroup)) {
    round_group<kGroup>(x, weights, rounded);
  }
  if (inputs == 0) return;
  float padded[kGroup] = {};
  std::copy_n(x, inputs, padded);
  round_group<kGroup>(padded, weights, rounded);
}

void round_token(const float* x, int64_t inputs, QuantConfig quant_config, float* rounded) {
  const auto round =
      quant_config.group == kUsualGroup ? round_groups<kUsualGroup> : round_groups<kUsualGroup / 2>;
  round(x, inputs, quant_config.kind, rounded);
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(pack_quantized_panel);
HWY_EXPORT(round_token);

void quantized::pack_panel(const Matrix& rows, int64_t first, const PackedMatrix& matrix) {
  HWY_DYNAMIC_DISPATCH(pack_quantized_panel)(rows, first, matrix);
}

void quantized::round_row(const float* x, int64_t inputs, QuantConfig quant_config, float* rounded) {
  HWY_DYNAMIC_DISPATCH(round_token)(x, inputs, quant_config, rounded);
}

void quantized::unpack_row(const PackedMatrix& matrix, int64_t output, float* to) {
  const QuantConfig quant_config = *matrix.quant_config;
  const int64_t width = matrix.panel_width, column = output % width;
  for (int64_t input = 0; input < matrix.inputs; input += quant_config.group) {
    const auto* codes = static_cast<const uint8_t*>(matrix.panel(output, input).data);
    const uint8_t* scales = codes + quant_config.code_bytes() * width;
    uint16_t bits = 0;
    std::memcpy(&bits, scales + 2 * column, 2);
    const auto scale = std::bit_cast<float>(uint32_t{bits} << 16);
    const auto byte = [&](int64_t word, int64_t k) { return codes[(word * width + column) * 4 + k % 4]; };
    for (int64_t k = 0; k < std::min(quant_config.group, matrix.inputs - input); ++k) {
      to[input + k] = scale * (quant_config.has_zeros() ? (byte(k / 8, k) >> (k & 4) & 0xF) -
                                                              scales[2 * width + column] / kZeroParts
                                                        : static_cast<int8_t>(byte(k / 4, k) - kInt8Excess));
    }
  }
}

}  // namespace shoal::kernels
#endif
