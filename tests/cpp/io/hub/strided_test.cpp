#include "shoal/io/hub/strided.h"

#include <numeric>

#include "shoal/core/random.h"
#include "support/scratch.h"

namespace shoal::hub {
namespace {

// A matrix whose elements are their own indices, and which counts what is read of it.
class CountedMatrix : public ::testing::Test {
 protected:
  static constexpr int64_t kRows = 3001, kColumns = 1013;

  TensorSource source() {
    return {StoredTensor::of("m", {kRows, kColumns}, "I32"), "",
            [this](int64_t first, std::span<std::byte> into) {
              const std::span values(reinterpret_cast<int32_t*>(into.data()), into.size() / sizeof(int32_t));
              EXPECT_LE(first + std::ssize(values), kRows * kColumns);
              std::iota(values.begin(), values.end(), static_cast<int32_t>(first));
              ++calls_;
              elements_ += std::ssize(values);
            }};
  }

  // Reads a part of each of these rows, as a tensor-parallel rank does.
  void read_rows(const std::function<int64_t(int64_t)>& row_at) {
    const TensorSource ahead = with_read_ahead(source());
    for (int64_t i = 0; i < kRows; ++i) {
      const int64_t first = row_at(i) * kColumns + 500;
      std::array<int32_t, 2> values{};
      ahead.read(first, std::as_writable_bytes(std::span(values)));
      ASSERT_THAT(values, ::testing::ElementsAre(first, first + 1));
    }
  }

  int64_t calls_ = 0, elements_ = 0;
};

TEST_F(CountedMatrix, RowsInOrderAreReadOnceAndInFewCalls) {
  read_rows([](int64_t i) { return i; });
  EXPECT_EQ(elements_, kRows * kColumns);
  EXPECT_LT(calls_, 20);
}

TEST_F(CountedMatrix, RowsInAnyOrderCostLittleMore) {
  const RandomKey key(1);
  read_rows([](int64_t i) { return kRows - 1 - i; });
  read_rows([&](int64_t i) { return static_cast<int64_t>((key.bits(i / 4) + i % 4) % kRows); });
  EXPECT_LT(elements_, 3 * kRows * kColumns);
}

TEST_F(CountedMatrix, GatheringSkipsLongGapsAndCrossesShortOnes) {
  std::vector<int32_t> values(2 * kRows);
  auto* into = reinterpret_cast<std::byte*>(values.data());
  gather(source(), {7, {2, kRows}, {1, kColumns}}, into);
  EXPECT_EQ(values[kRows + 5], 7 + 1 + 5 * kColumns);
  EXPECT_EQ(elements_, 2 * kRows);
  calls_ = 0;
  gather(source(), {7, {2, kRows}, {1, 50}}, into);
  EXPECT_EQ(values[kRows + 5], 7 + 1 + 5 * 50);
  EXPECT_EQ(calls_, 1);
}

}  // namespace
}  // namespace shoal::hub
