#pragma once

#include <array>
#include <compare>
#include <initializer_list>
#include <utility>

namespace shoal::layout {

// The axes of the device mesh, outermost first. Consecutive ranks differ along Tensor, whose collectives are
// the most frequent and so should stay within a host.
enum class Axis {
  Replicate,  // Data parallelism in which each rank keeps a copy of the model states.
  Shard,      // Data parallelism over which ZeRO may shard the model states.
  Expert,     // Data parallelism whose ranks may hold different routed experts.
  Sequence,   // The ranks take the same rows, and each computes some of their tokens.
  Tensor,     // The ranks take the same tokens, and each computes part of every layer.
};

inline constexpr std::array kAxes = {Axis::Replicate, Axis::Shard, Axis::Expert, Axis::Sequence,
                                     Axis::Tensor};

// A set of mesh axes, written as `Axis::Shard | Axis::Sequence`.
class AxisSet {
 public:
  constexpr AxisSet() = default;
  constexpr AxisSet(Axis axis) : bits_(1U << static_cast<unsigned>(axis)) {}

  constexpr bool contains(AxisSet axes) const { return (bits_ & axes.bits_) == axes.bits_; }

  friend constexpr AxisSet operator|(AxisSet a, AxisSet b) { return AxisSet(a.bits_ | b.bits_); }
  friend constexpr AxisSet operator-(AxisSet a, AxisSet b) { return AxisSet(a.bits_ & ~b.bits_); }
  auto operator<=>(const AxisSet&) const = default;

 private:
  constexpr explicit AxisSet(unsigned bits) : bits_(bits) {}

  unsigned bits_ = 0;
};

constexpr AxisSet operator|(Axis a, Axis b) { return AxisSet(a) | AxisSet(b); }

// A step's rows are divided along these axes, so their size is the data-parallel world size.
inline constexpr AxisSet kDataAxes = Axis::Replicate | Axis::Shard | Axis::Expert;
inline constexpr AxisSet kAllAxes = kDataAxes | Axis::Sequence | Axis::Tensor;

// The ranks arranged as a row-major grid with named axes. It is integer arithmetic only, so it can describe
// any rank of a job of any size. parallel::ProcessGroups has the communicators.
class DeviceMesh {
 public:
  // An axis that is not listed has size 1.
  DeviceMesh() = default;
  DeviceMesh(std::initializer_list<std::pair<Axis, int>> sizes);

  // The number of ranks in a group along `axes`: those that have the same coordinates on all other axes.
  int size(AxisSet axes = kAllAxes) const;

  // The position of `rank` in its group along `axes`, from 0 to size(axes) - 1. It grows with the rank.
  int index(int rank, AxisSet axes) const;

 private:
  int extent(Axis axis) const { return sizes_[static_cast<int>(axis)]; }

  std::array<int, kAxes.size()> sizes_ = {1, 1, 1, 1, 1};
};

}  // namespace shoal::layout
