// The optimizer's kernels. A parameter's shard may start at any offset of a flat buffer, so they cannot use
// aligned packets. Instead, each work-item issues several loads, a work-group's width apart, before it uses
// any.
#pragma once

#include <cmath>
#include <variant>

#include "shoal/backend/kernels/common/kernel_set.h"
#include "shoal/backend/kernels/gpu/packet.h"
#include "shoal/backend/kernels/gpu/queue.h"

namespace shoal::kernels::gpu {

// The operations that formulas.h needs.
SHOAL_DEVICE inline float root(float value) { return std::sqrt(value); }
SHOAL_DEVICE inline float sign(float value) { return value == 0 ? 0.0F : std::copysign(1.0F, value); }

#define SHOAL_WANTS_ARITHMETIC
#include "shoal/backend/kernels/common/formulas.h"

template <typename Kind>
struct Update {
  static constexpr int kItems = kUsualItems;
  static constexpr int kPerItem = 4;
  static constexpr int64_t kPerGroup = kItems * kPerItem;
  using Local = NoLocalMemory;

  struct Element {
    float weight, gradient, state[kMaxStates];
  };

  template <typename Group>
  SHOAL_DEVICE void operator()(const Group& group, Local& /*local*/) const {
    for (int item = group.item; item < kItems; item += group.items) {
      const int64_t first = group.index * kPerGroup + item;
      Element elements[kPerItem] = {};
      SHOAL_UNROLL
      for (int k = 0; k < kPerItem; ++k) {
        if (first + k * kItems < arrays.count) elements[k] = read(first + k * kItems);
      }
      SHOAL_UNROLL
      for (int k = 0; k < kPerItem; ++k) {
        if (first + k * kItems < arrays.count) apply<Group>(elements[k], first + k * kItems);
      }
    }
  }

  SHOAL_DEVICE Element read(int64_t i) const {
    Element element{arrays.before.master[i], arrays.gradient[i]};
    SHOAL_UNROLL
    for (int s = 0; s != Kind::kStates; ++s) element.state[s] = arrays.before.state[s][i];
    return element;
  }

  template <typename Group>
  SHOAL_DEVICE void apply(Element element, int64_t i) const {
    element.gradient *= gradient_scale;
    evaluate(formula, element.weight, element.gradient, element.state);
    SHOAL_UNROLL
    for (int s = 0; s != Kind::kStates; ++s) arrays.after.state[s][i] = element.state[s];
    if constexpr (Kind::kYieldsDirection) {
      arrays.gradient[i] = element.gradient;
    } else {
      arrays.after.master[i] = element.weight;
      if (arrays.rounded.data != nullptr) store<Group>(element.weight, arrays.rounded + i);
    }
  }

  Kind formula;
  float gradient_scale;
  UpdateArrays arrays;
};

template <typename Launcher>
void update(const Queue<Launcher>& queue, const Formula& formula, float gradient_scale,
            const UpdateArrays& arrays) {
  const auto run = [&]<typename Kind>(const Kind& kind) {
    queue.run_groups(ceil_div(arrays.count, Update<Kind>::kPerGroup),
                     Update<Kind>{kind, gradient_scale, arrays});
  };
  std::visit(run, formula);
}

// Writes one fp32 sum of squares for each work-group.
struct SumSquares {
  static constexpr int kItems = kUsualItems;
  static constexpr int kPerItem = 32;
  static constexpr int64_t kPerGroup = kItems * kPerItem;
  using Local = GroupSums;

  template <typename Group>
  SHOAL_DEVICE void operator()(const Group& group, Local& local) const {
    const float* own = values + group.index * kPerGroup;
    const int length = std::min(count - group.index * kPerGroup, int64_t{kPerGroup});
    float sum = 0;
    for (int item = group.item; item < kItems; item += group.items) {
      float run = 0;
      SHOAL_UNROLL
      for (int k = 0; k < kPerItem; ++k) {
        const float value = item + k * kItems < length ? own[item + k * kItems] : 0.0F;
        run = Group::multiply_add(value, value, run);
      }
      sum += run;
    }
    sum = local.sum(group, sum);
    if (group.item == 0) sums[group.index] = sum;
  }

  const float* values;
  int64_t count;
  float* sums;
};

// Adds those sums to the total, in a single work-group. It is the only kernel that needs fp64.
struct AddSums {
  static constexpr int kItems = kUsualItems;
  struct Local {
    double of_items[kItems];
  };

  template <typename Group>
  SHOAL_DEVICE void operator()(const Group& group, Local& local) const {
    double sum = 0;
    for (int64_t i = group.item; i < count; i += group.items) sum += sums[i];
    local.of_items[group.item] = sum;
    group.barrier();
    if (group.item != 0) return;
    for (int item = 1; item < group.items && item < count; ++item) sum += local.of_items[item];
    *total += sum;
  }

  const float* sums;
  int64_t count;
  double* total;
};

template <typename Launcher>
void add_squares(const Queue<Launcher>& queue, const float* values, int64_t count, double* sum) {
  if (count == 0) return;
  const int64_t groups = ceil_div(count, SumSquares::kPerGroup);
  const Scratch sums = queue.scratch(groups);
  queue.run_groups(groups, SumSquares{values, count, sums.get()});
  queue.run_groups(1, AddSums{sums.get(), groups, sum});
}

}  // namespace shoal::kernels::gpu
