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

template <int kWidth>
struct GatedActivation {
  template <typename Group>
  SHOAL_DEVICE void run(int64_t packet) const {
    const int64_t at = packet * kWidth;
    auto [gates, values] = load<Group, kWidth>(gate + at, up + at);
    SHOAL_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] *= activate<Group>(activation, gates[i]).value;
    store<Group>(values, out + at);
  }

  Activation activation;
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
      const Activated activated = activate<Group>(activation, gates[i]);
      for_gate[i] = gradients[i] * ups[i] * activated.derivative;
      for_up[i] = gradients[i] * activated.value;
    }
    store<Group>(for_gate, gate_gradient + at);
    store<Group>(for_up, up_gradient + at);
  }

  Activation activation;
  Array gate, up, out_gradient, gate_gradient, up_gradient;
};

// Runs Body<width>{activation, arrays...} over `count` values.
template <template <int> typename Body, typename Launcher, typename... Arrays>
void run_packets(const Queue<Launcher>& queue, Activation activation, int64_t count, Arrays... arrays) {
  const auto run = [&](auto width) { queue.run_each(count / width(), Body<width()>{activation, arrays...}); };
  with_packet_width(run, count, arrays...);
}

}  // namespace shoal::kernels::gpu
