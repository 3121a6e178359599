#include <gmock/gmock.h>

#include "shoal/core/layout/balance.h"
#include "shoal/core/layout/flat_layout.h"
#include "shoal/core/layout/mesh.h"
#include "shoal/core/layout/shares.h"
#include "shoal/core/random.h"

namespace shoal::layout {
namespace {

TEST(DeviceMesh, EverySetOfAxesDividesTheRanksAsNestedLoopsDo) {
  // 1,024 ranks, and sizes that are not powers of two.
  for (const std::array<int, 5> sizes : {std::array{2, 16, 4, 2, 4}, std::array{3, 1, 5, 2, 7}}) {
    const DeviceMesh mesh{{Axis::Replicate, sizes[0]},
                          {Axis::Shard, sizes[1]},
                          {Axis::Expert, sizes[2]},
                          {Axis::Sequence, sizes[3]},
                          {Axis::Tensor, sizes[4]}};
    for (unsigned chosen = 0; chosen < 32; ++chosen) {
      AxisSet axes;
      for (size_t i = 0; i < 5; ++i) axes = (chosen >> i & 1U) != 0 ? axes | kAxes[i] : axes;
      std::map<std::array<int, 5>, int> members;  // By the coordinates on the other axes.
      std::array<int, 5> coordinates{};
      for (int rank = 0; rank < mesh.size(); ++rank) {
        std::array<int, 5> group = coordinates;
        for (size_t i = 0; i < 5; ++i) group[i] *= axes.contains(kAxes[i]) ? 0 : 1;
        ASSERT_EQ(mesh.index(rank, axes), members[group]++);
        for (int i = 4; i >= 0 && ++coordinates[i] == sizes[i]; --i) coordinates[i] = 0;
      }
      EXPECT_EQ(coordinates, (std::array<int, 5>{})) << "the loops end with the last rank";
      EXPECT_EQ(std::ssize(members), mesh.size(kAllAxes - axes));
      for (const auto& [group, count] : members) ASSERT_EQ(count, mesh.size(axes));
    }
  }
}

TEST(FlatLayout, RangesTileEveryTensorAndStayInTheirShards) {
  for (const int shards : {1, 2, 3, 7, 1024}) {
    std::vector<int64_t> sizes(20);
    const RandomKey key(shards);
    for (int i = 0; i < 20; ++i) {
      sizes[i] = 1 + static_cast<int64_t>(key.bits(i) % (int64_t{1} << (2 * i)));
    }
    const FlatLayout layout(sizes, shards);
    int64_t previous_end = 0;
    for (size_t tensor = 0; tensor < sizes.size(); ++tensor) {
      const int64_t offset = layout.offset(tensor);
      EXPECT_GE(offset, previous_end);
      EXPECT_EQ(offset % FlatLayout::kAlignment, 0);
      previous_end = offset + sizes[tensor];
      int64_t covered = 0;
      for (int shard = 0; shard < shards; ++shard) {
        const Range range = layout.range_in_shard(tensor, shard);
        if (range.empty()) continue;
        ASSERT_EQ(range.begin, covered);
        ASSERT_GE(offset + range.begin, shard * layout.shard_size());
        ASSERT_LE(offset + range.end, (shard + 1) * layout.shard_size());
        covered = range.end;
      }
      EXPECT_EQ(covered, sizes[tensor]);
    }
    EXPECT_LE(layout.size() - previous_end, (shards + 1) * FlatLayout::kAlignment);
  }
}

// A [3, 7, 2] tensor, or a [3, 2, 7] one, and so on, whose axis of 7 is cut. The ranks hold some of it in
// common.
TensorSpec cut_spec(int axis, int rank) {
  TensorSpec spec{
      .shape = {3, 2},
      .split = {Style::Column, axis, 7, {{{0, 2}, {5, 7}}, {{2, 3}, {5, 6}}, {{3, 5}}, {{0, 7}}}, rank}};
  spec.shape.insert(spec.shape.begin() + axis, count_below(spec.split.own(), 7));
  return spec;
}

// The flat index in the whole tensor of each element of the share.
std::vector<int64_t> held_elements(const TensorSpec& spec) {
  const int64_t inner = std::array{6, 2, 1}[spec.split.axis];
  std::vector<int64_t> held;
  for (int64_t i = 0; i < spec.whole_elements(); ++i) {
    for (const Range& range : spec.split.own()) {
      if (i / inner % 7 >= range.begin && i / inner % 7 < range.end) held.push_back(i);
    }
  }
  return held;
}

std::vector<int64_t> elements_of(const std::vector<Range>& runs) {
  std::vector<int64_t> elements;
  for (const Range& run : runs) {
    EXPECT_TRUE(!run.empty() && (elements.empty() || elements.back() + 1 < run.begin));
    for (int64_t i = run.begin; i < run.end; ++i) elements.push_back(i);
  }
  return elements;
}

TEST(Shares, MapEveryRangeToTheWholeTensorAndBack) {
  for (int which = 0; which < 12; ++which) {
    const int rank = which % 4;
    const TensorSpec spec = cut_spec(which / 4, rank), other = cut_spec(which / 4, 3 - rank);
    const std::vector<int64_t> held = held_elements(spec);
    ASSERT_EQ(held.size(), spec.elements());
    for (int64_t begin = 0; begin < spec.elements(); ++begin) {
      for (int64_t end = begin + 1; end <= spec.elements(); ++end) {
        const std::vector<int64_t> expected(held.begin() + begin, held.begin() + end);
        ASSERT_EQ(elements_of(whole_runs(spec, {begin, end})), expected);
        ASSERT_EQ(share_within(other, rank, {begin == 0 ? 0 : held[begin - 1] + 1, expected.back() + 1}),
                  (Range{begin, end}));
        std::vector<int64_t> striped(end - begin, -1);
        const std::vector<Stripes> all = stripes_of(other, rank, {begin, end});
        ASSERT_LE(all.size(), 6);
        for (const auto& [count, length, share, whole] : all) {
          for (int64_t i = 0; i < count * length; ++i) {
            striped.at(share.begin + i / length * share.stride + i % length - begin) =
                whole.begin + i / length * whole.stride + i % length;
          }
        }
        ASSERT_EQ(striped, expected);
      }
    }
  }
}

TEST(Shares, GiveEachElementOneFirstHolder) {
  for (int axis = 0; axis < 3; ++axis) {
    std::vector<int> holders(42);
    for (int rank = 0; rank < 4; ++rank) {
      const TensorSpec spec = cut_spec(axis, rank);
      for (const Range part : {Range{0, 5}, Range{5, spec.elements()}}) {
        for (const int64_t i : elements_of(first_held(spec, rank, part))) ++holders[held_elements(spec)[i]];
      }
    }
    EXPECT_THAT(holders, ::testing::Each(1));
  }
  Split split = cut_spec(0, 0).split;
  split.shares.pop_back();
  EXPECT_THAT(copied_ranges(split), ::testing::ElementsAre(Range{5, 6}));
}

TEST(Chunks, CoverARangeInBoundedParts) {
  EXPECT_THAT(
      chunks_of({5, kChunkElements + 7}),
      ::testing::ElementsAre(Range{5, kChunkElements + 5}, Range{kChunkElements + 5, kChunkElements + 7}));
  EXPECT_TRUE(chunks_of({5, 5}).empty());
}

TEST(Balance, PutsTheCostliestJobsApart) {
  EXPECT_THAT(balance(std::vector<double>{1, 5, 2, 4, 2}, 2), ::testing::ElementsAre(1, 0, 1, 1, 0));
}

}  // namespace
}  // namespace shoal::layout
