// Rows of ids, which need no model. tests/python/io/test_data.py checks text and chat against transformers.

#include "shoal/io/data/dataset.h"

#include <malloc.h>
#include <sys/stat.h>

#include <barrier>
#include <thread>

#include "shoal/io/data/prompts.h"
#include "support/scratch.h"

namespace shoal::data {
namespace {

using ::testing::ContainsRegex;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using testing::is_rejected_with;

class DatasetTest : public ::testing::Test {
 protected:
  DataOptions options(std::string_view rows) const {
    return {.files = {folder.write("rows.jsonl", rows)}, .vocabulary_size = 50, .seq_len = 4};
  }

  testing::ScratchFolder folder;
};

// Lines of 0 to 6 ids.
std::string many_rows(int count) {
  std::string rows;
  for (int row = 0; row < count; ++row) {
    rows += "{\"input_ids\": [";
    for (int at = 0; at < row % 7; ++at) rows += concat(at > 0 ? "," : "", (row + at) % 50);
    rows += "]}\n";
  }
  return rows;
}

// What each of `ranks` threads makes of the data, or its error.
std::vector<std::string> scan_on_ranks(const DataOptions& options, int ranks) {
  std::barrier meeting(ranks);
  std::vector<std::vector<int64_t>> posted(ranks);
  std::vector<std::string> results(ranks);
  const auto run = [&](int rank) {
    const auto sum = [&](std::span<int64_t> values) {
      posted[rank].assign(values.begin(), values.end());
      meeting.arrive_and_wait();
      std::ranges::fill(values, 0);
      for (const auto& part : posted) std::ranges::transform(values, part, values.begin(), std::plus());
      meeting.arrive_and_wait();
    };
    try {
      const Dataset data(options, {.index = rank, .count = ranks, .sum = sum});
      results[rank] = concat(data.summary(), data.fingerprint(), data.preview(data.size() - 1, false));
    } catch (const InputError& error) {
      results[rank] = error.what();
    }
  };
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads[rank] = std::jthread(run, rank);
  threads.clear();
  return results;
}

TEST_F(DatasetTest, CutsKeepsAndDropsRowsAcrossFiles) {
  DataOptions two_files = options(R"({"input_ids": []}
      {"input_ids": [1, 2, 3, 4, 5, 6]}
      {"input_ids": []}
      {"input_ids": []}
      {"input_ids": [7]})");
  two_files.files.push_back(folder.write("more.json", R"([{"input_ids": [8, 9], "labels": [8, -100]},
      {"input_ids": []}, {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, -100]}])"));
  two_files.truncates_token_ids = true;
  const Dataset data(two_files);

  ASSERT_EQ(data.size(), 4);
  EXPECT_THAT(data.sample(0).ids, ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(data.sample(0).labels, ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(data.sample(1).ids, ElementsAre(7));
  EXPECT_THAT(data.sample(2).labels, ElementsAre(8, -100));
  EXPECT_EQ(data.summary(),
            "4 rows of input_ids: 11 tokens, 4 trained; 1 truncated to 4 tokens (longest 6), 2 fully masked, "
            "4 dropped as empty");
  EXPECT_THAT(data.preview(0, false), EndsWith("line 2: 4 tokens (cut from 6), 3 trained\n1 [[2 3 4]]"));
  EXPECT_THAT(data.preview(3, true), EndsWith("1 trained\n1 2 \x1B[1;32m3\x1B[0m 4"));
  EXPECT_THAT([&] { data.preview(4, false); }, is_rejected_with("there is no row 5"));
}

TEST_F(DatasetTest, SplitsALongDocumentButNotALongReply) {
  const Dataset data(
      options(R"({"input_ids": [9, 9]} {"input_ids": [1, 2, 3, 4, 5, 6, 7, 8]} {"input_ids": []}
      {"input_ids": [1, 2, 3, 4, 5], "labels": [-100, -100, 3, 4, -100]})"));
  ASSERT_EQ(data.size(), 5);
  EXPECT_THAT(data.sample(1).ids, ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(data.sample(2).ids, ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(data.sample(3).ids, ElementsAre(7, 8));
  EXPECT_THAT(data.sample(4).labels, ElementsAre(-100, -100, 3, 4));
  EXPECT_THAT(data.summary(), HasSubstr("16 tokens, 10 trained; 1 split into 3, 1 truncated"));
  EXPECT_NO_THROW(data.require_whole_replies());

  const Dataset cropped(options(R"({"input_ids": [1, 2, 3, 4, 5], "labels": [-100, -100, 3, 4, 5]})"));
  EXPECT_THAT([&] { cropped.require_whole_replies(); }, is_rejected_with("line 1: the row is longer"));
}

TEST_F(DatasetTest, ReadsALongDocumentOnceForAllItsWindows) {
  const Dataset data(options(Json{{"input_ids", std::vector<int>(100, 7)}}.dump()));
  data.sample(20);
  folder.write("rows.jsonl", "");
  EXPECT_THAT(data.sample(3).ids, ElementsAre(7, 7, 7, 7));
}

TEST_F(DatasetTest, RejectsIdsAndLabelsOutsideTheVocabulary) {
  const auto load = [&](std::string_view row) { Dataset(options(concat(many_rows(3), row))); };
  EXPECT_NO_THROW(load(R"({"input_ids": [0, 49]})"));
  EXPECT_THAT([&] { load(R"({"input_ids": [1, 50]})"); }, is_rejected_with("line 4: the token id 50 is"));
  EXPECT_THAT([&] { load(R"({"input_ids": [1, -100]})"); }, is_rejected_with("the token id -100"));
  EXPECT_THAT([&] { load(R"({"input_ids": [1], "labels": [-1]})"); }, is_rejected_with("the label -1 is"));
}

TEST_F(DatasetTest, RejectsDataThatTrainsNothing) {
  EXPECT_THAT([&] { Dataset(options(R"({"input_ids": [1]})")); }, is_rejected_with("would be trained"));
  EXPECT_THAT([&] { Dataset(options(R"({"input_ids": [1,2,3,4,5], "labels": [-100,-100,-100,-100,5]})")); },
              is_rejected_with("raise --seq-len"));
}

TEST_F(DatasetTest, RowsOfIdsCannotFollowTrainOn) {
  DataOptions last = options(R"({"input_ids": [1, 2]})");
  last.train_on = TrainOn::LastResponse;
  EXPECT_THAT([&] { Dataset{last}; }, is_rejected_with("line 1: --train-on last-response needs text"));
}

TEST_F(DatasetTest, RejectsAColumnThatNoRowHas) {
  DataOptions mapped = options(R"({"input_ids": [1, 2]} {"input_ids": [1, 2], "targets": [-100, 3]})");
  mapped.columns = {{"labels", "targets"}};
  EXPECT_THAT(Dataset(mapped).sample(1).labels, ElementsAre(-100, 3));
  mapped.columns = {{"labels", "target"}};
  EXPECT_THAT([&] { Dataset{mapped}; }, is_rejected_with("no row has \"target\""));
}

TEST_F(DatasetTest, ExplainsWhatIsNotAFile) {
  const auto load = [](const fs::path& path) { Dataset({.files = {path}, .seq_len = 4}); };
  EXPECT_THAT([&] { load("someone/Chats-2.5"); }, is_rejected_with("load_dataset('someone/Chats-2.5'"));
  EXPECT_THAT([&] { load("absent/train.jsonl"); }, is_rejected_with("No such file"));
  EXPECT_THAT([&] { load(folder.path()); }, is_rejected_with("is a folder"));
  ASSERT_EQ(::mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT([&] { load(folder.path() / "pipe"); }, is_rejected_with("is a pipe"));
}

TEST_F(DatasetTest, IsTheSameAtAnyRankCount) {
  for (const int rows : {3, 4099}) {
    const DataOptions same = options(many_rows(rows));
    const std::string alone = scan_on_ranks(same, 1)[0];
    EXPECT_THAT(alone, HasSubstr("rows of input_ids"));
    for (const int ranks : {2, 3, 5}) EXPECT_THAT(scan_on_ranks(same, ranks), Each(alone));
  }
}

// Each row starts with its own number.
std::string numbered_rows(int count) {
  std::string rows;
  for (int row = 0; row < count; ++row) rows += concat(R"({"input_ids": [)", row, ", 1]}\n");
  return rows;
}

std::vector<int32_t> numbers_in(const Dataset& data) {
  std::vector<int32_t> numbers(data.size());
  for (int64_t row = 0; row < data.size(); ++row) numbers[row] = data.sample(row).ids[0];
  return numbers;
}

TEST_F(DatasetTest, ASplitPutsEachRowInOnePartAndKeepsTheOrder) {
  DataOptions split = options(numbered_rows(50));
  std::vector<int32_t> smaller;
  for (const auto& [size, count] : {std::pair{0.001, 1}, {1.0, 1}, {0.14, 7}, {20.0, 20}, {49.0, 49}}) {
    split.eval_split = size;
    const Dataset data(split);
    const std::vector<int32_t> held = numbers_in(data.held_out());
    ASSERT_EQ(held.size(), count);
    std::vector<int32_t> all;
    std::ranges::merge(held, numbers_in(data), std::back_inserter(all));
    EXPECT_EQ(all, numbers_in(Dataset({.files = split.files, .vocabulary_size = 50, .seq_len = 4})));
    EXPECT_TRUE(std::ranges::includes(held, smaller));
    EXPECT_THAT(data.summary(), HasSubstr(concat(2 * (50 - count), " tokens, ", 50 - count, " trained")));
    smaller = held;
  }
}

// Checkpoints depend on it: other rows would be ones that the run has trained on.
TEST_F(DatasetTest, ASplitTakesTheSameRowsInEveryRelease) {
  DataOptions split = options(numbered_rows(50));
  split.eval_split = 5;
  EXPECT_THAT(numbers_in(Dataset(split).held_out()), ElementsAre(1, 6, 9, 28, 42));
}

TEST_F(DatasetTest, RejectsASplitThatLeavesEitherPartNothing) {
  const auto hold_out = [&](std::string_view rows, double size) {
    DataOptions split = options(rows);
    split.eval_split = size;
    Dataset(split).held_out();
  };
  EXPECT_THAT([&] { hold_out(numbered_rows(3), 3); }, is_rejected_with("nothing to train on"));
  EXPECT_THAT([&] { hold_out(numbered_rows(3), 0.9); }, is_rejected_with("nothing to train on"));
  for (const double size : {0.0, -1.0, 1.5}) {
    EXPECT_THAT([&] { hold_out(numbered_rows(3), size); }, is_rejected_with("give a number of rows"));
  }
  EXPECT_THAT([&] { hold_out(R"({"input_ids": [1, 2]} {"input_ids": [1]})", 1); },
              is_rejected_with("no token to evaluate"));
}

TEST_F(DatasetTest, EveryRankNamesTheFirstBadRow) {
  const DataOptions bad = options(concat(many_rows(3101), "{\"a\": 1}\n{\"b\": 1}\n{\"c\": 1}\n"));
  for (const int ranks : {1, 2, 3}) {
    EXPECT_THAT(scan_on_ranks(bad, ranks), Each(HasSubstr("line 3102: the row has \"a\"")));
  }
}

TEST_F(DatasetTest, FingerprintFollowsIdsLabelsAndOrderOnly) {
  const auto print = [&](std::string_view rows) { return Dataset(options(rows)).fingerprint(); };
  const uint64_t original = print(R"({"input_ids": [1, 2]} {"input_ids": [3, 4]})");
  EXPECT_EQ(original, print(R"([{"input_ids": [1, 2], "labels": [1, 2]}, {"input_ids": [3, 4], "x": 1}])"));
  EXPECT_NE(original, print(R"({"input_ids": [3, 4]} {"input_ids": [1, 2]})"));
  EXPECT_NE(original, print(R"({"input_ids": [1, 2, 3]} {"input_ids": [4]})"));
  EXPECT_NE(original, print(R"({"input_ids": [1, 2]} {"input_ids": [3, 4], "labels": [3, -100]})"));
  EXPECT_NE(original, print(R"({"input_ids": [1, 2]} {"input_ids": [3, 5], "labels": [3, 4]})"));
}

TEST_F(DatasetTest, FingerprintCoversAllOfASplitRow) {
  DataOptions same = options(R"({"input_ids": [1, 2, 3, 4, 5]})");
  const Dataset split(same);
  same.long_rows = LongRows::Truncate;
  EXPECT_EQ(split.truncated_identity(), concat("1 rows, ", std::hex, Dataset(same).fingerprint()));
  EXPECT_NE(split.fingerprint(), Dataset(options(R"({"input_ids": [1, 2, 3, 4, 6]})")).fingerprint());
}

TEST_F(DatasetTest, KeepsNoText) {
  const auto heap_bytes = [] { return static_cast<int64_t>(::mallinfo2().uordblks + ::mallinfo2().hblkhd); };
  std::string rows;
  for (int row = 0; row < 100; ++row) {
    rows += concat(R"({"input_ids": [1, 2], "note": ")", std::string(40'000, 'x'), "\"}\n");
  }
  const DataOptions large = options(rows);
  const int64_t before = heap_bytes();
  const Dataset data(large);
  EXPECT_LT(heap_bytes() - before, std::ssize(rows) / 10);
}

TEST_F(DatasetTest, NoticesAFileThatWasRewritten) {
  const Dataset data(options(R"({"input_ids": [1, 2]})"));
  for (const char* rows : {R"({"input_ids": [1, 2, 3]})", R"({"input_ids": [1, 3]})", ""}) {
    folder.write("rows.jsonl", rows);
    EXPECT_THAT([&] { data.sample(0); },
                ::testing::ThrowsMessage<Error>(ContainsRegex("changed.*rows.jsonl")));
  }
}

TEST(Prompts, OfIdsNeedNoTokenizer) {
  const testing::ScratchFolder folder;
  const fs::path file = folder.write("prompts.jsonl", "{\"input_ids\": [3, 4]}\n{\"input_ids\": [9]}\n");
  EXPECT_THAT(read_prompts(file, {}), ElementsAre(ElementsAre(3, 4), ElementsAre(9)));
  EXPECT_THAT([&] { read_prompts(folder.write("a.jsonl", R"({"text": "a"})"), {}); },
              is_rejected_with(R"(line 1: the row has "text", but needs "prompt")"));
}

}  // namespace
}  // namespace shoal::data
