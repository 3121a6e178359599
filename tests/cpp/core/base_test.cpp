#include <gmock/gmock.h>

#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/core/parallel.h"
#include "shoal/core/random.h"
#include "shoal/core/strings.h"
#include "support/scratch.h"

namespace shoal {
namespace {

using namespace std::string_literals;
using testing::is_rejected_with;
using testing::ScratchFolder;

TEST(TextFile, GivesTheSameTextInEveryEncoding) {
  const ScratchFolder folder;
  const std::string text = "a\u00E9\U0001F41F";
  for (const std::string& bytes : {text, "\xEF\xBB\xBF" + text, "\xFF\xFE\x61\0\xE9\0\x3D\xD8\x1F\xDC"s,
                                   "\xFE\xFF\0\x61\0\xE9\xD8\x3D\xDC\x1F"s}) {
    EXPECT_EQ(read_text_file(folder.write("text", bytes)), text);
  }
  EXPECT_THAT([&] { read_text_file(folder.write("text", "a\ncaf\xE9")); },
              is_rejected_with("text\" line 2: the text is not UTF-8"));
}

TEST(TextFile, NamesWhatCannotBeRead) {
  const ScratchFolder folder;
  EXPECT_THAT([&] { read_file(folder.path() / "absent"); }, is_rejected_with("absent\": No such file"));
  EXPECT_THAT([&] { read_file(folder.path()); }, is_rejected_with("is a folder"));
}

TEST(TextFile, TheLimitHoldsWithAndWithoutAKnownSize) {
  const ScratchFolder folder;
  const fs::path file = folder.path() / "five";
  write_file_atomically(file, "12345");
  EXPECT_EQ(read_file(file, 5), "12345");
  EXPECT_THAT([&] { read_file(file, 4); }, is_rejected_with("more than 4 B"));
  EXPECT_THAT([] { read_file("/dev/zero", 200 << 10); }, is_rejected_with("more than 200.0 KiB"));
}

TEST(Json, RefusesDeepNestingButNotBracketsInStrings) {
  EXPECT_THAT([] { parse_json(std::string(100000, '['), "input"); }, is_rejected_with("input nests"));
  EXPECT_EQ(parse_json(R"("\")" + std::string(500, '[') + "\"", "input"), "\"" + std::string(500, '['));
  EXPECT_THAT([] { parse_json("{\n  oops}", "input"); }, is_rejected_with("line 2"));
}

TEST(Strings, SuggestsOnlyNearWords) {
  const std::vector<std::string> words = {"stage", "overlap_comm"};
  EXPECT_EQ(closest_match("Overlap_com", words), "overlap_comm");
  EXPECT_EQ(closest_match("banana", words), std::nullopt);
}

TEST(Strings, FormatsSizesAndTimes) {
  EXPECT_EQ(format_bytes(3 << 29), "1.5 GiB");
  EXPECT_EQ(format_duration(185), "3m05s");
  EXPECT_EQ(format_duration(7800), "2h10m");
}

TEST(Parallel, VisitsEachIndexOnceEvenWhenNested) {
  std::vector<std::atomic<int>> visits(1001);
  parallel_blocks(1001, 64, [&](int64_t begin, int64_t end) {
    parallel_for(end - begin, [&](int64_t i) { ++visits[begin + i]; });
  });
  for (const auto& count : visits) EXPECT_EQ(count, 1);
}

TEST(Parallel, RethrowsTheEarliestFailure) {
  const auto loop = [] { parallel_for(1000, [](int64_t i) { require(i < 7, "task ", i, "."); }); };
  EXPECT_THAT(loop, is_rejected_with("task 7."));
}

TEST(Team, FinishesEachLoopBeforeTheNext) {
  const int threads = thread_count();
  std::vector<int> visits(7);
  run_in_parallel_region([&] {
    EXPECT_EQ(thread_count(), threads);
    for (int round = 1; round <= 2000; ++round) {
      parallel_for(7, [&](int64_t i) { parallel_for(3, [&](int64_t) { visits[i] += thread_count(); }); });
      ASSERT_THAT(visits, ::testing::Each(3 * round));
    }
  });
  EXPECT_EQ(thread_count(), threads);
}

TEST(Team, WakesItsThreadsAfterAPause) {
  run_in_parallel_region([] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    std::latch everyone(thread_count());
    parallel_for(thread_count(), [&](int64_t) { everyone.arrive_and_wait(); });
  });
}

TEST(Team, PassesOnAFailure) {
  const auto loop = [] { parallel_for(1000, [](int64_t i) { require(i < 7, "task ", i, "."); }); };
  EXPECT_THAT([&] { run_in_parallel_region(loop); }, is_rejected_with("task 7."));
}

TEST(Random, HasTheMomentsOfItsDistribution) {
  const RandomKey key = RandomKey(1).with("weight");
  constexpr int kDraws = 100000;
  double uniform = 0, normal = 0, normal_square = 0;
  for (int i = 0; i < kDraws; ++i) {
    uniform += key.uniform(i);
    normal += key.normal(i);
    normal_square += key.normal(i) * key.normal(i);
  }
  EXPECT_NEAR(uniform / kDraws, 0.5, 0.005);
  EXPECT_NEAR(normal / kDraws, 0, 0.015);
  EXPECT_NEAR(normal_square / kDraws, 1, 0.02);
  EXPECT_NE(key.bits(0), RandomKey(1).with("weighs").bits(0));
}

}  // namespace
}  // namespace shoal
