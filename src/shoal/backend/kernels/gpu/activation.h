#pragma once

#include <cmath>

#include "shoal/backend/kernels/common/activation.h"
#include "shoal/backend/kernels/gpu/packet.h"
#include "shoal/backend/kernels/gpu/queue.h"

namespace shoal::kernels::gpu {

SHOAL_DEVICE inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

struct Activated {
  float value, derivative;
};

template <typename Group>
SHOAL_DEVICE Activated activate(Activation activation, float x) {
  if (activation == Activation::Silu) {
    const float factor = sigmoid(x), value = x * factor;
    return {value, Group::multiply_add(value, 1 - factor, factor)};
  }
  if (activation == Activation::GeluTanh) {
    const float factor = sigmoid(x * (kGeluLinear + kGeluCubic * x * x)), value = x * factor;
    return {value, value * (kGeluLinear + 3 * kGeluCubic * x * x) * (1 - factor) + factor};
  }
  if (activation == Activation::Gelu) {
    const float factor = std::erfc(x * -0.707106781F) / 2;
    return {x * factor, x * kNormalDensityAtZero * std::exp(x * x / -2) + factor};
  }
  if (activation == Activation::Relu) return {x < 0 ? 0.0F : x, x > 0 ? 1.0F : 0.0F};
  const bool is_tanh = activation == Activation::Tanh;
  const float value = is_tanh ? std::tanh(x) : sigmoid(x);
  return {value, (is_tanh ? 1 : value) - value * value};
}

// The two factors of a gated linear unit. Clamping keeps NaN.
template <typename Group>
SHOAL_DEVICE Activated gate_factor(Glu glu, float gate) {
  if (!glu.is_clamped()) return activate<Group>(glu.activation, gate);
  const float clamped = gate > glu.limit ? glu.limit : gate;
  const float factor = sigmoid(clamped * glu.alpha), value = clamped * factor;
  return {value, gate > glu.limit ? 0.0F : Group::multiply_add(value * glu.alpha, 1 - factor, factor)};
}

SHOAL_DEVICE inline Activated up_factor(Glu glu, float up) {
  if (!glu.is_clamped()) return {up, 1};
  if (up > glu.limit) return {1 + glu.limit, 0};
  if (up < -glu.limit) return {1 - glu.limit, 0};
  return {1 + up, 1};
}

template <int kWidth>
struct GatedActivation {
  template <typename Group>
  SHOAL_DEVICE void run(int64_t packet) const {
    const int64_t at = packet * kWidth;
    auto [gates, values] = load<Group, kWidth>(gate + at, up + at);
    SHOAL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      values[i] = up_factor(glu, values[i]).value * gate_factor<Group>(glu, gates[i]).value;
    }
    store<Group>(values, out + at);
  }

  Glu glu;
  Array gate, up, out;
};

template <int kWidth>
struct GatedActivationBackward {
  template <typename Group>
  SHOAL_DEVICE void run(int64_t packet) const {
    const int64_t at = packet * kWidth;
    const auto [gates, ups, gradients] = load<Group, kWidth>(gate + at, up + at, out_gradient + at);
    Packet<float, kWidth> for_gate, for_up;
    SHOAL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const Activated of_gate = gate_factor<Group>(glu, gates[i]), of_up = up_factor(glu, ups[i]);
      for_gate[i] = gradients[i] * of_up.value * of_gate.derivative;
      for_up[i] = gradients[i] * of_gate.value * of_up.derivative;
    }
    store<Group>(for_gate, gate_gradient + at);
    store<Group>(for_up, up_gradient + at);
  }

  Glu glu;
  Array gate, up, out_gradient, gate_gradient, up_gradient;
};

// Runs Body<width>{glu, arrays...} over `count` values.
template <template <int> typename Body, typename Launcher, typename... Arrays>
void run_packets(const Queue<Launcher>& queue, Glu glu, int64_t count, Arrays... arrays) {
  const auto run = [&](auto width) { queue.run_each(count / width(), Body<width()>{glu, arrays...}); };
  with_packet_width(run, count, arrays...);
}

}  // namespace shoal::kernels::gpu
