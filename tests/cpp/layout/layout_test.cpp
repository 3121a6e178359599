#include <gmock/gmock.h>

#include "shoal/base/random.h"
#include "shoal/layout/balance.h"
#include "shoal/layout/flat_layout.h"

namespace shoal::layout {
namespace {

TEST(FlatLayout, PiecesTileEveryTensorAndStayInTheirSlices) {
  for (const int slices : {1, 2, 3, 7, 1024}) {
    std::vector<int64_t> sizes(20);
    const RandomKey key(slices);
    for (int i = 0; i < 20; ++i) {
      sizes[i] = 1 + static_cast<int64_t>(key.bits(i) % (int64_t{1} << (2 * i)));
    }
    const FlatLayout layout(sizes, slices);
    int64_t previous_end = 0;
    for (size_t tensor = 0; tensor < sizes.size(); ++tensor) {
      const int64_t offset = layout.offset(tensor);
      EXPECT_GE(offset, previous_end);
      EXPECT_EQ(offset % FlatLayout::kAlignment, 0);
      previous_end = offset + sizes[tensor];
      int64_t covered = 0;
      for (int slice = 0; slice < slices; ++slice) {
        const Range piece = layout.piece(tensor, slice);
        if (piece.empty()) continue;
        ASSERT_EQ(piece.begin, covered);
        ASSERT_GE(offset + piece.begin, slice * layout.slice_size());
        ASSERT_LE(offset + piece.end, (slice + 1) * layout.slice_size());
        covered = piece.end;
      }
      EXPECT_EQ(covered, sizes[tensor]);
    }
    EXPECT_LE(layout.size() - previous_end, (slices + 1) * FlatLayout::kAlignment);
  }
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
