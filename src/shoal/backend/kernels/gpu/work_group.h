// The GPU kernels are written once, for CUDA, SYCL and the tests' host. They use SYCL's terms: a work-group
// is a CUDA block, a subgroup is a warp, a work-item is a thread, and local memory is shared memory. A kernel
// is a plain struct with
//
//   static constexpr int kItems;                        the items that it wants in a work-group
//   struct Local;                                       the memory that they share, uninitialised
//   void operator()(const Group& group, Local&) const;  what each item runs
//
// It must also work with fewer items, down to one, and with any subgroup size. A Group is a WorkItem with
//
//   void barrier() const;                               for all items; makes their writes to Local visible
//   float subgroup_sum(float) const, subgroup_max       for all lanes; each gets the result
//   static float multiply_add(float, float, float);     nothing else is ever fused
//   static float from_fp16(uint16_t), from_bf16
//   static uint16_t to_fp16(float), to_bf16             to nearest even
#pragma once

#include <cstdint>

#include "shoal/backend/kernels/common/portable.h"

namespace shoal::kernels::gpu {

// The indices of one work-item, each with the count that bounds it.
struct WorkItem {
  int64_t index;  // The index of its work-group in the whole launch.
  int item, items;
  int subgroup, subgroups;
  int lane, lanes;  // In its subgroup.
};

struct NoLocalMemory {};

inline constexpr int kUsualItems = 256;

// Local memory for sums over a whole work-group.
struct GroupSums {
  // Every work-item must call this, and all get the same result.
  template <typename Group>
  SHOAL_DEVICE float sum(const Group& group, float value) {
    value = group.subgroup_sum(value);
    if (group.lane == 0) of_subgroups[group.subgroup] = value;
    group.barrier();
    float total = 0;
    for (int i = 0; i < group.subgroups; ++i) total += of_subgroups[i];
    group.barrier();
    return total;
  }

  float of_subgroups[kUsualItems];
};

// The kernel that calls body.run<Group>(i) for each i below `count`. Adjacent work-items get adjacent i.
template <typename Body>
struct Each {
  static constexpr int kItems = kUsualItems;
  using Local = NoLocalMemory;

  template <typename Group>
  SHOAL_DEVICE void operator()(const Group& group, Local& /*local*/) const {
    for (int item = group.item; item < kItems; item += group.items) {
      const int64_t i = group.index * kItems + item;
      if (i < count) body.template run<Group>(i);
    }
  }

  int64_t count;
  Body body;
};

}  // namespace shoal::kernels::gpu
