#pragma once

#include <cmath>

#include "shoal/backend/kernels/gpu/packet.h"
#include "shoal/backend/kernels/gpu/queue.h"

namespace shoal::kernels::gpu {

// The work-items that share one row, which are a whole work-group or one subgroup.
template <typename Group>
struct RowItems {
  template <int kWidth, typename Visit>
  SHOAL_DEVICE void for_each_packet(int64_t columns, const Visit& visit) const {
    const int step = (whole ? group.items : group.lanes) * kWidth;
    for (int64_t i = (whole ? group.item : group.lane) * kWidth; i < columns; i += step) visit(i);
  }

  SHOAL_DEVICE float sum(float value) const {
    return whole ? sums.sum(group, value) : group.subgroup_sum(value);
  }

  SHOAL_DEVICE bool is_first() const { return (whole ? group.item : group.lane) == 0; }

  const Group& group;
  GroupSums& sums;
  bool whole;
};

// The kernel that calls body.run(items, row) for each row of body.x. A short row, such as one head, would
// leave most of a work-group idle, so it gets a subgroup.
template <typename Body>
struct EachRow {
  static constexpr int kItems = kUsualItems;
  static constexpr int64_t kLongestShortRow = 512;
  static constexpr int64_t kShortRowsPerGroup = 8;
  using Local = GroupSums;

  SHOAL_HOST_DEVICE bool long_rows() const { return body.x.columns > kLongestShortRow; }
  int64_t groups() const { return long_rows() ? body.x.rows : ceil_div(body.x.rows, kShortRowsPerGroup); }

  template <typename Group>
  SHOAL_DEVICE void operator()(const Group& group, Local& local) const {
    if (long_rows()) return body.run(RowItems<Group>{group, local, true}, group.index);
    for (int i = group.subgroup; i < kShortRowsPerGroup; i += group.subgroups) {
      const int64_t row = group.index * kShortRowsPerGroup + i;
      if (row < body.x.rows) body.run(RowItems<Group>{group, local, false}, row);
    }
  }

  Body body;
};

template <typename Launcher, typename Body>
void run_rows(const Queue<Launcher>& queue, const Body& body) {
  const EachRow<Body> kernel{body};
  queue.run_groups(kernel.groups(), kernel);
}

SHOAL_DEVICE inline float inverse_root_mean(float squares, int64_t count, float epsilon) {
  return 1 / std::sqrt(squares / static_cast<float>(count) + epsilon);
}

// Both passes read a row twice instead of storing it, since the second read hits the cache.
template <int kWidth>
struct NormRow {
  template <typename Group>
  SHOAL_DEVICE void run(const RowItems<Group>& items, int64_t row) const {
    float squares = 0;
    items.template for_each_packet<kWidth>(x.columns, [&](int64_t at) {
      const auto [values] = load<Group, kWidth>(x.at(row) + at);
      SHOAL_UNROLL
      for (int i = 0; i < kWidth; ++i) squares = Group::multiply_add(values[i], values[i], squares);
    });
    const float inverse = inverse_root_mean(items.sum(squares), x.columns, epsilon);
    items.template for_each_packet<kWidth>(x.columns, [&](int64_t at) {
      auto [values, weights] = load<Group, kWidth>(x.at(row) + at, weight + at);
      SHOAL_UNROLL
      for (int i = 0; i < kWidth; ++i) values[i] = values[i] * inverse * weights[i];
      store<Group>(values, out.at(row) + at);
    });
  }

  Matrix x;
  Array weight;
  float epsilon;
  Matrix out;
};

template <typename Launcher>
void rms_norm(const Queue<Launcher>& queue, const Matrix& x, Array weight, float epsilon, const Matrix& out) {
  with_packet_width([&](auto width) { run_rows(queue, NormRow<width()>{x, weight, epsilon, out}); }, x,
                    weight, out);
}

template <int kWidth>
struct NormRowBackward {
  template <typename Group>
  SHOAL_DEVICE void run(const RowItems<Group>& items, int64_t row) const {
    const auto load_all = [&](int64_t at) {
      return load<Group, kWidth>(x.at(row) + at, weight + at, out_gradient.at(row) + at);
    };
    float squares = 0, dot = 0;
    items.template for_each_packet<kWidth>(x.columns, [&](int64_t at) {
      const auto [values, weights, gradients] = load_all(at);
      SHOAL_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        squares = Group::multiply_add(values[i], values[i], squares);
        dot = Group::multiply_add(gradients[i] * weights[i], values[i], dot);
      }
    });
    const float inverse = inverse_root_mean(items.sum(squares), x.columns, epsilon);
    const float along_x = items.sum(dot) * inverse / static_cast<float>(x.columns);
    if (inverses != nullptr && items.is_first()) inverses[row] = inverse;
    items.template for_each_packet<kWidth>(x.columns, [&](int64_t at) {
      auto [values, weights, gradients] = load_all(at);
      SHOAL_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        gradients[i] =
            Group::multiply_add(values[i] * inverse, -along_x, gradients[i] * weights[i]) * inverse;
      }
      store<Group>(gradients, x_gradient.at(row) + at);
    });
  }

  Matrix x;
  Array weight;
  float epsilon;
  Matrix out_gradient, x_gradient;
  float* inverses;  // Receives each row's inverse root mean square, unless null.
};

// The weight's gradient is a sum over all rows. A tree reduction, first over strips of rows and then over
// their sums, keeps the device busy for any shape and fixes the order of additions.
inline constexpr int kStripRows = 16;

template <int kWidth>
struct WeightGradientOfStrip {
  template <typename Group>
  SHOAL_DEVICE void run(int64_t packet) const {
    const int64_t first = packet * kWidth / x.columns * kStripRows;
    const int64_t at = packet * kWidth % x.columns;
    Packet<float, kWidth> sum{};
    for (int64_t row = first; row < std::min(first + kStripRows, x.rows); ++row) {
      const float inverse = inverses[row];
      const auto [values, gradients] = load<Group, kWidth>(x.at(row) + at, out_gradient.at(row) + at);
      SHOAL_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        sum[i] = Group::multiply_add(gradients[i], values[i] * inverse, sum[i]);
      }
    }
    store<Group>(sum, {sums + packet * kWidth});
  }

  Matrix x, out_gradient;
  const float* inverses;
  float* sums;  // [strips, columns]
};

struct SumRows {
  static constexpr int kRows = 32;

  template <typename Group>
  SHOAL_DEVICE void run(int64_t i) const {
    const int64_t first = i / columns * kRows;
    const float* column = values + first * columns + i % columns;
    float sum = 0;
    SHOAL_UNROLL
    for (int row = 0; row < kRows; ++row) sum += first + row < rows ? column[row * columns] : 0.0F;
    sums[i] = accumulate ? sums[i] + sum : sum;
  }

  const float* values;
  int64_t rows, columns;
  float* sums;  // One row for every kRows.
  bool accumulate;
};

template <typename Launcher>
void add_rows(const Queue<Launcher>& queue, const float* values, int64_t rows, int64_t columns,
              float* total) {
  if (rows <= SumRows::kRows) return queue.run_each(columns, SumRows{values, rows, columns, total, true});
  const int64_t fewer = ceil_div(rows, SumRows::kRows);
  const Scratch sums = queue.scratch(fewer * columns);
  queue.run_each(fewer * columns, SumRows{values, rows, columns, sums.get(), false});
  add_rows(queue, sums.get(), fewer, columns, total);
}

template <typename Launcher>
void rms_norm_backward(const Queue<Launcher>& queue, const Matrix& x, Array weight, float epsilon,
                       const Matrix& out_gradient, const Matrix& x_gradient, float* weight_gradient) {
  const auto run = [&](auto width) {
    const Scratch inverses = queue.scratch(weight_gradient != nullptr ? x.rows : 0);
    run_rows(queue, NormRowBackward<width()>{x, weight, epsilon, out_gradient, x_gradient, inverses.get()});
    if (inverses == nullptr) return;
    const int64_t strips = ceil_div(x.rows, kStripRows);
    const Scratch sums = queue.scratch(strips * x.columns);
    queue.run_each(strips * x.columns / width(),
                   WeightGradientOfStrip<width()>{x, out_gradient, inverses.get(), sums.get()});
    add_rows(queue, sums.get(), strips, x.columns, weight_gradient);
  };
  with_packet_width(run, x, weight, out_gradient, x_gradient);
}

}  // namespace shoal::kernels::gpu
