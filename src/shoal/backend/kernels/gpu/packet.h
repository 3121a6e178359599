#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels::gpu {

// Consecutive values that a work-item loads or stores at once. A GPU's widest access is 16 aligned bytes.
template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Packet {
  SHOAL_DEVICE T& operator[](int i) { return values[i]; }
  SHOAL_DEVICE const T& operator[](int i) const { return values[i]; }

  T values[kWidth];
};

inline constexpr int kWidePacket = 8;

inline bool suits_wide_packets(int64_t count) { return count % kWidePacket == 0; }

inline bool suits_wide_packets(Array array) {
  return reinterpret_cast<uintptr_t>(array.data) % alignof(Packet<float, kWidePacket>) == 0;
}

inline bool suits_wide_packets(const Matrix& matrix) {
  return suits_wide_packets(matrix.values) && suits_wide_packets(matrix.columns) &&
         suits_wide_packets(matrix.row_stride);
}

// Calls launch(width) with a compile-time width: kWidePacket if all operands are aligned for it, or else 1.
template <typename Launch, typename... Operands>
void with_packet_width(const Launch& launch, const Operands&... operands) {
  if ((suits_wide_packets(operands) && ...)) return launch(std::integral_constant<int, kWidePacket>());
  launch(std::integral_constant<int, 1>());
}

// 16-bit values stay two to a word until they are widened. Splitting them earlier would stall on the load.
template <int kWidth>
using NarrowPacket = std::conditional_t<kWidth == 1, Packet<uint16_t, 1>, Packet<uint32_t, (kWidth + 1) / 2>>;

template <DType kDType, int kWidth>
using StoredPacket = std::conditional_t<kDType == DType::Fp32, Packet<float, kWidth>, NarrowPacket<kWidth>>;

template <typename Group, DType kDType, int kWidth>
SHOAL_DEVICE Packet<float, kWidth> widen(const StoredPacket<kDType, kWidth>& stored) {
  if constexpr (kDType == DType::Fp32) {
    return stored;
  } else {
    Packet<float, kWidth> wide;
    SHOAL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const auto bits = static_cast<uint16_t>(stored[i / 2] >> (i % 2 * 16));
      wide[i] = kDType == DType::Fp16 ? Group::from_fp16(bits) : Group::from_bf16(bits);
    }
    return wide;
  }
}

// A load that has been issued but not yet used, so that its latency overlaps with other loads.
template <int kWidth>
class Fetch {
 public:
  SHOAL_DEVICE explicit Fetch(Array from) : dtype_(from.dtype) {
    if (dtype_ == DType::Fp32) {
      wide_ = *static_cast<const Packet<float, kWidth>*>(from.data);
    } else {
      narrow_ = *static_cast<const NarrowPacket<kWidth>*>(from.data);
    }
  }

  template <typename Group>
  SHOAL_DEVICE Packet<float, kWidth> get() const {
    if (dtype_ == DType::Fp32) return wide_;
    if (dtype_ == DType::Fp16) return widen<Group, DType::Fp16, kWidth>(narrow_);
    return widen<Group, DType::Bf16, kWidth>(narrow_);
  }

 private:
  DType dtype_;
  Packet<float, kWidth> wide_{};
  NarrowPacket<kWidth> narrow_{};
};

// Loads a packet from each array. All the loads are issued before any is converted, to overlap their latency.
template <typename Group, int kWidth, typename... Arrays>
SHOAL_DEVICE std::array<Packet<float, kWidth>, sizeof...(Arrays)> load(Arrays... from) {
  const auto get_all = [](const auto&... fetches) {
    return std::array<Packet<float, kWidth>, sizeof...(Arrays)>{fetches.template get<Group>()...};
  };
  return get_all(Fetch<kWidth>(from)...);
}

template <typename Group, int kWidth>
SHOAL_DEVICE void store(const Packet<float, kWidth>& wide, Array to) {
  if (to.dtype == DType::Fp32) {
    *static_cast<Packet<float, kWidth>*>(to.data) = wide;
    return;
  }
  Packet<uint16_t, kWidth> narrow;
  SHOAL_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    narrow[i] = to.dtype == DType::Fp16 ? Group::to_fp16(wide[i]) : Group::to_bf16(wide[i]);
  }
  *static_cast<Packet<uint16_t, kWidth>*>(to.data) = narrow;
}

template <typename Group>
SHOAL_DEVICE void store(float value, Array to) {
  store<Group>(Packet<float, 1>{value}, to);
}

SHOAL_DEVICE inline float* floats(Array fp32) { return static_cast<float*>(fp32.data); }

}  // namespace shoal::kernels::gpu
