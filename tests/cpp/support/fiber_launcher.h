#pragma once

#include <ucontext.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "shoal/core/error.h"
#include "support/host_gpu_kernels.h"

// Full work-groups on the host, shaped like CUDA's. Each item is a fiber that runs until it must wait for
// others, so a missing barrier gives a wrong answer, and one that some items skip gives an error.
namespace shoal::testing {

class Fibers {
 public:
  static constexpr int kLanes = 32;

  explicit Fibers(int items)
      : fibers_(items),
        stacks_(new std::byte[items * kStackBytes]),
        values_(items),
        subgroups_(items / kLanes) {}

  // Each subgroup gets as far ahead of the others as it can. `backwards` lets the last go first.
  void run(const std::function<void(int)>& work, bool backwards) {
    const int subgroups = std::ssize(subgroups_);
    work_ = &work;
    running = this;
    for (int item = 0; item < subgroups * kLanes; ++item) prepare(item);
    for (bool moved = true; moved;) {
      moved = false;
      for (int i = 0; i < subgroups; ++i) {
        while (resume_subgroup(backwards ? subgroups - 1 - i : i)) moved = true;
      }
    }
    work_ = nullptr;
    ensure(std::ranges::all_of(fibers_, &Fiber::done),
           "some items wait at a barrier that others never reach");
  }

  void wait_for_group() { wait(group_, std::ssize(fibers_)); }

  template <typename Combine>
  float reduce_subgroup(float value, const Combine& combine) {
    const int subgroup = item_ / kLanes;
    values_[item_] = value;
    wait(subgroups_[subgroup], kLanes);
    value = values_[subgroup * kLanes];
    for (int lane = 1; lane < kLanes; ++lane) value = combine(value, values_[subgroup * kLanes + lane]);
    wait(subgroups_[subgroup], kLanes);
    return value;
  }

 private:
  static constexpr size_t kStackBytes = 64 << 10;

  struct Barrier {
    int waiting = 0, round = 0;
  };

  struct Fiber {
    ucontext_t context;
    const Barrier* barrier;  // It sleeps while this is in `round`.
    int round;
    bool done;
  };

  static void start() {
    (*running->work_)(running->item_);
    running->fibers_[running->item_].done = true;
  }

  void prepare(int item) {
    Fiber& fiber = fibers_[item] = {};
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = &stacks_[item * kStackBytes];
    fiber.context.uc_stack.ss_size = kStackBytes;
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, start, 0);
  }

  // Says whether any of its items could run.
  bool resume_subgroup(int subgroup) {
    bool moved = false;
    for (item_ = subgroup * kLanes; item_ < (subgroup + 1) * kLanes; ++item_) {
      Fiber& fiber = fibers_[item_];
      if (fiber.done || (fiber.barrier != nullptr && fiber.barrier->round == fiber.round)) continue;
      swapcontext(&scheduler_, &fiber.context);
      moved = true;
    }
    return moved;
  }

  void wait(Barrier& barrier, int items) {
    Fiber& fiber = fibers_[item_];
    fiber.barrier = &barrier;
    fiber.round = barrier.round;
    if (++barrier.waiting == items) barrier = {0, barrier.round + 1};
    swapcontext(&fiber.context, &scheduler_);
  }

  static inline Fibers* running = nullptr;  // makecontext passes no pointers.

  std::vector<Fiber> fibers_;
  std::unique_ptr<std::byte[]> stacks_;
  std::vector<float> values_;
  std::vector<Barrier> subgroups_;
  Barrier group_;
  ucontext_t scheduler_{};
  const std::function<void(int)>* work_ = nullptr;
  int item_ = 0;
};

struct FiberItem : kernels::gpu::WorkItem, HostArithmetic {
  void barrier() const { fibers.wait_for_group(); }
  float subgroup_sum(float value) const { return fibers.reduce_subgroup(value, std::plus<>()); }
  float subgroup_max(float value) const { return fibers.reduce_subgroup(value, std::ranges::max); }

  Fibers& fibers;
};

struct FiberLauncher {
  static constexpr int64_t kMaxGroups = 5;  // So that kernels are cut into several launches.

  template <typename Kernel>
  static void launch(void* /*stream*/, const Kernel& kernel, int64_t first_group, int64_t groups) {
    constexpr int kItems = Kernel::kItems, kLanes = Fibers::kLanes;
    ensure(groups > 0 && groups <= kMaxGroups, "a launch of ", groups, " work-groups");
    Fibers& fibers = fibers_for<kItems>();
    typename Kernel::Local local;
    for (int64_t index = first_group; index < first_group + groups; ++index) {
      poison(&local, sizeof(local));
      const auto work = [&](int item) {
        kernel(
            FiberItem{
                {index, item, kItems, item / kLanes, kItems / kLanes, item % kLanes, kLanes}, {}, fibers},
            local);
      };
      fibers.run(work, index % 2 == 1);
    }
  }

  template <int kItems>
  static Fibers& fibers_for() {
    static Fibers fibers(kItems);
    return fibers;
  }
};

}  // namespace shoal::testing
