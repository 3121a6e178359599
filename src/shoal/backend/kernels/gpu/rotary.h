#pragma once

#include "shoal/backend/kernels/gpu/packet.h"
#include "shoal/backend/kernels/gpu/queue.h"

namespace shoal::kernels::gpu {

// Each task rotates one packet of pairs, or copies one packet of the unrotated rest of a head.
template <int kWidth>
struct Rotate {
  SHOAL_HOST_DEVICE int64_t tasks_per_head() const { return (head_dim - cos.columns) / kWidth; }

  template <typename Group>
  SHOAL_DEVICE void run(int64_t task) const {
    const int64_t pairs = cos.columns;
    const int64_t at = task % tasks_per_head() * kWidth;
    const int64_t head = task / tasks_per_head() % heads;
    const int64_t token = task / tasks_per_head() / heads;
    const Array from = x.at(token) + (head * head_dim + at);
    const Array to = out.at(token) + (head * head_dim + at);
    if (at >= pairs) return store<Group>(load<Group, kWidth>(from + pairs)[0], to + pairs);
    const auto [first, second, cosines, sines] =
        load<Group, kWidth>(from, from + pairs, cos.at(token) + at, sin.at(token) + at);
    Packet<float, kWidth> new_first, new_second;
    SHOAL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      new_first[i] = Group::multiply_add(second[i], -direction * sines[i], first[i] * cosines[i]);
      new_second[i] = Group::multiply_add(first[i], direction * sines[i], second[i] * cosines[i]);
    }
    store<Group>(new_first, to);
    store<Group>(new_second, to + pairs);
  }

  Matrix x, cos, sin;
  int64_t heads, head_dim;
  float direction;  // 1 or -1.
  Matrix out;
};

template <typename Launcher>
void rotate(const Queue<Launcher>& queue, const Matrix& x, const Matrix& cos, const Matrix& sin,
            int64_t head_dim, bool reverse, const Matrix& out) {
  if (x.columns == 0) return;
  const auto run = [&](auto width) {
    const Rotate<width()> body{x, cos, sin, x.columns / head_dim, head_dim, reverse ? -1.0F : 1.0F, out};
    queue.run_each(x.rows * body.heads * body.tasks_per_head(), body);
  };
  with_packet_width(run, x, cos, sin, head_dim, out);
}

}  // namespace shoal::kernels::gpu
