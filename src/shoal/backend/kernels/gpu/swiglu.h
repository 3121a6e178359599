#pragma once

#include <cmath>

#include "shoal/backend/kernels/gpu/packet.h"
#include "shoal/backend/kernels/gpu/queue.h"

namespace shoal::kernels::gpu {

SHOAL_DEVICE inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

template <int kWidth>
struct Swiglu {
  template <typename Group>
  SHOAL_DEVICE void run(int64_t packet) const {
    const int64_t at = packet * kWidth;
    auto [gates, values] = load<Group, kWidth>(gate + at, up + at);
    SHOAL_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] *= gates[i] * sigmoid(gates[i]);
    store<Group>(values, out + at);
  }

  Array gate, up, out;
};

template <int kWidth>
struct SwigluBackward {
  template <typename Group>
  SHOAL_DEVICE void run(int64_t packet) const {
    const int64_t at = packet * kWidth;
    const auto [gates, ups, gradients] = load<Group, kWidth>(gate + at, up + at, out_gradient + at);
    Packet<float, kWidth> for_gate, for_up;
    SHOAL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const float openness = sigmoid(gates[i]);
      const float silu = gates[i] * openness;
      for_gate[i] = gradients[i] * ups[i] * Group::multiply_add(silu, 1 - openness, openness);
      for_up[i] = gradients[i] * silu;
    }
    store<Group>(for_gate, gate_gradient + at);
    store<Group>(for_up, up_gradient + at);
  }

  Array gate, up, out_gradient, gate_gradient, up_gradient;
};

// Runs Body<width>{arrays...} over `count` values.
template <template <int> typename Body, typename Launcher, typename... Arrays>
void run_packets(const Queue<Launcher>& queue, int64_t count, Arrays... arrays) {
  const auto run = [&](auto width) { queue.run_each(count / width(), Body<width()>{arrays...}); };
  with_packet_width(run, count, arrays...);
}

}  // namespace shoal::kernels::gpu
