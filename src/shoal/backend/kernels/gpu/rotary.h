#pragma once

#include "shoal/backend/kernels/common/kernel_set.h"
#include "shoal/backend/kernels/gpu/packet.h"
#include "shoal/backend/kernels/gpu/queue.h"

namespace shoal::kernels::gpu {

// Each task rotates one packet of pairs, or copies one packet of the unrotated rest of a head.
template <int kWidth, bool kInterleaved>
struct Rotate {
  SHOAL_HOST_DEVICE int64_t tasks_per_head() const { return (head_dim - cos.columns) / kWidth; }

  template <typename Group>
  SHOAL_DEVICE void run(int64_t task) const {
    const int64_t pairs = cos.columns;
    const int64_t at = task % tasks_per_head() * kWidth;
    const int64_t head = task / tasks_per_head() % heads;
    const int64_t token = task / tasks_per_head() / heads;
    const Array from = x.at(token) + head * head_dim;
    const Array to = out.at(token) + head * head_dim;
    if (at >= pairs) return store<Group>(load<Group, kWidth>(from + (at + pairs))[0], to + (at + pairs));
    // The pairs lie in two packets: one in each half, or two neighbors.
    const int64_t low = kInterleaved ? 2 * at : at;
    const int64_t high = low + (kInterleaved ? kWidth : pairs);
    auto packets = load<Group, kWidth>(from + low, from + high, cos.at(token) + at, sin.at(token) + at);
    SHOAL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const int index = kInterleaved ? 2 * i : i;
      const int partner = index + (kInterleaved ? 1 : kWidth);
      float& first = packets[index / kWidth][index % kWidth];
      float& second = packets[partner / kWidth][partner % kWidth];
      const float cosine = packets[2][i], sine = direction * packets[3][i];
      const float new_first = Group::multiply_add(second, -sine, first * cosine);
      second = Group::multiply_add(first, sine, second * cosine);
      first = new_first;
    }
    store<Group>(packets[0], to + low);
    store<Group>(packets[1], to + high);
  }

  Matrix x, cos, sin;
  int64_t heads, head_dim;
  float direction;  // 1 or -1.
  Matrix out;
};

template <typename Launcher>
void rotate(const Queue<Launcher>& queue, const Matrix& x, const RotaryArguments& rotary, const Matrix& out) {
  if (x.columns == 0) return;
  const auto run = [&](auto width, auto interleaved) {
    const Rotate<width(), interleaved()> body{x,
                                              rotary.cos,
                                              rotary.sin,
                                              x.columns / rotary.head_dim,
                                              rotary.head_dim,
                                              rotary.reverse ? -1.0F : 1.0F,
                                              out};
    queue.run_each(x.rows * body.heads * body.tasks_per_head(), body);
  };
  const auto choose_pairing = [&](auto width) {
    if (rotary.interleaved) return run(width, std::true_type());
    run(width, std::false_type());
  };
  with_packet_width(choose_pairing, x, rotary.cos, rotary.sin, rotary.head_dim, out);
}

}  // namespace shoal::kernels::gpu
