#pragma once

#include <type_traits>

#include "shoal/backend/kernels/common/quantization.h"
#include "shoal/backend/kernels/gpu/packet.h"
#include "shoal/backend/kernels/gpu/queue.h"

namespace shoal::kernels::gpu {

// Reads kWidth consecutive weights at a time, which always belong to one quantization group.
template <Quantization kKind, int kWidth>
class Dequantizer {
 public:
  explicit Dequantizer(const QuantizedMatrix& matrix)
      : matrix_(matrix),
        groups_(matrix.quant_config.groups(matrix.inputs)),
        group_shift_(matrix.quant_config.group == kUsualGroup ? 5 : 4) {}

  template <typename Group>
  SHOAL_DEVICE Packet<float, kWidth> read(int64_t output, int input) const {
    constexpr int kBits = kKind == Quantization::Int4 ? 4 : 8;
    constexpr int kPerWord = 32 / kBits;
    constexpr int kWords = (kWidth + kPerWord - 1) / kPerWord;
    const uint64_t code = (output * groups_ << group_shift_) + input;
    const uint64_t group = code >> group_shift_;
    const auto words = *reinterpret_cast<const Packet<uint32_t, kWords>*>(matrix_.codes + code / kPerWord);
    const float scale = Group::from_bf16(matrix_.scales[group]);
    const float zero = kKind == Quantization::Int4 ? matrix_.zeros[group] * (1 / kZeroParts) : 0;
    const int skipped = kWidth < kPerWord ? code % kPerWord : 0;
    Packet<float, kWidth> weights;
    SHOAL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const uint32_t bits = words[i / kPerWord] >> ((skipped + i % kPerWord) * kBits);
      const int value =
          kKind == Quantization::Int4 ? static_cast<int>(bits & 0xF) : static_cast<int8_t>(bits);
      weights[i] = scale * (static_cast<float>(value) - zero);
    }
    return weights;
  }

 private:
  QuantizedMatrix matrix_;
  int64_t groups_;
  int group_shift_;
};

// A work-group computes a few outputs of one row, which share the loads of x. Adjacent work-groups compute
// the same outputs of other rows, so they find the weights in the cache.
template <Quantization kKind, int kWidth>
struct QuantizedProduct {
  static constexpr int kItems = 128;
  static constexpr int kOutputs = 4;
  using Local = GroupSums;

  template <typename Group>
  SHOAL_DEVICE void operator()(const Group& group, Local& local) const {
    const int64_t row = group.index % out.rows;
    const int64_t first = group.index / out.rows * kOutputs;
    const int64_t before = picks == nullptr ? 0 : picks[row] * out.columns;
    const float* token = floats(x.at(row / (out.rows / x.rows)));
    float sums[kOutputs] = {};
    for (int input = group.item * kWidth; input < x.columns; input += group.items * kWidth) {
      const auto values = *reinterpret_cast<const Packet<float, kWidth>*>(token + input);
      SHOAL_UNROLL
      for (int j = 0; j < kOutputs; ++j) {
        const int64_t output = first + j < out.columns ? first + j : first;
        const auto line = weights.template read<Group>(before + output, input);
        SHOAL_UNROLL
        for (int i = 0; i < kWidth; ++i) sums[j] = Group::multiply_add(values[i], line[i], sums[j]);
      }
    }
    SHOAL_UNROLL
    for (int j = 0; j < kOutputs; ++j) {
      const float sum = local.sum(group, sums[j]);
      if (group.item == 0 && first + j < out.columns) *floats(out.at(row, first + j)) = sum;
    }
  }

  Matrix x;
  Dequantizer<kKind, kWidth> weights;
  const int64_t* picks;
  Matrix out;
};

template <Quantization kKind, int kWidth>
struct Dequantize {
  template <typename Group>
  SHOAL_DEVICE void run(int64_t packet) const {
    const int64_t output = packet * kWidth / out.columns;
    const int input = packet * kWidth - output * out.columns;
    store<Group>(weights.template read<Group>(output, input), out.at(output, input));
  }

  Dequantizer<kKind, kWidth> weights;
  Matrix out;
};

// Calls launch(kind, width) with constants that suit the weights and an unquantized operand.
template <typename Launch>
void with_quant_config(const QuantizedMatrix& matrix, const Matrix& operand, const Launch& launch) {
  const auto with_width = [&](auto width) {
    if (matrix.quant_config.kind == Quantization::Int4) {
      return launch(std::integral_constant<Quantization, Quantization::Int4>(), width);
    }
    launch(std::integral_constant<Quantization, Quantization::Int8>(), width);
  };
  with_packet_width(with_width, operand);
}

template <typename Launcher>
void multiply_quantized(const Queue<Launcher>& queue, const Matrix& x, const QuantizedMatrix& matrix,
                        const int64_t* picks, const Matrix& out) {
  with_quant_config(matrix, x, [&](auto kind, auto width) {
    using Weights = Dequantizer<decltype(kind)::value, decltype(width)::value>;
    using Kernel = QuantizedProduct<decltype(kind)::value, decltype(width)::value>;
    queue.run_groups(out.rows * ceil_div(out.columns, Kernel::kOutputs),
                     Kernel{x, Weights(matrix), picks, out});
  });
}

template <typename Launcher>
void dequantize(const Queue<Launcher>& queue, const QuantizedMatrix& matrix, const Matrix& out) {
  with_quant_config(matrix, out, [&](auto kind, auto width) {
    using Weights = Dequantizer<decltype(kind)::value, decltype(width)::value>;
    using Body = Dequantize<decltype(kind)::value, decltype(width)::value>;
    queue.run_each(out.rows * out.columns / width(), Body{Weights(matrix), out});
  });
}

}  // namespace shoal::kernels::gpu
