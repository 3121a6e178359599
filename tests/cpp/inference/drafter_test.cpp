// Prompt lookup, and the length of drafts on simulated machines.
#include "shoal/inference/drafter.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>

namespace shoal::inference {
namespace {

using ::testing::ElementsAre;
using Text = std::vector<int32_t>;

Text counting(int32_t first, int64_t count) {
  Text text(count);
  std::iota(text.begin(), text.end(), first);
  return text;
}

Text concatenated(std::initializer_list<Text> parts) {
  Text text;
  for (const Text& part : parts) text.insert(text.end(), part.begin(), part.end());
  return text;
}

// The prediction after reading `reply` token by token.
Text predicted_after(const Text& prompt, const Text& reply, int64_t count) {
  const Text all = concatenated({prompt, reply});
  PromptLookup lookup(prompt, std::ssize(prompt));
  while (lookup.size() < std::ssize(all)) lookup.advance(all);
  return lookup.predict(all, count);
}

TEST(PromptLookup, PrefersTheLongestMatchAndThenTheLatest) {
  const Text prompt = {1, 2, 3, 4, 50, 9, 3, 4, 60, 4, 70};
  EXPECT_THAT(predicted_after(prompt, {1, 2, 3, 4}, 2), ElementsAre(50, 9));
  EXPECT_THAT(predicted_after(concatenated({prompt, {8, 3, 4}}), {}, 2), ElementsAre(60, 4));
  EXPECT_THAT(predicted_after(prompt, {8, 4}, 1), ElementsAre(70));
  EXPECT_THAT(predicted_after(prompt, {8}, 3), ElementsAre());
  EXPECT_THAT(predicted_after({1}, {}, 3), ElementsAre());
}

TEST(PromptLookup, ContinuesARepetitionPastTheEnd) {
  EXPECT_THAT(predicted_after({7, 1, 2}, {1}, 5), ElementsAre(2, 1, 2, 1, 2));
}

TEST(PromptLookup, GoesBackToAPassageAfterAnEdit) {
  const Text prompt = concatenated({counting(0, 30), {12, 99}}), start = counting(0, 10);
  EXPECT_THAT(predicted_after(prompt, concatenated({start, {77}}), 2), ElementsAre(11, 12));
  EXPECT_THAT(predicted_after(prompt, concatenated({start, {77, 78, 79, 12}}), 2), ElementsAre(13, 14));
}

// A search through earlier occurrences would take minutes on these.
TEST(PromptLookup, ReadsALongRunOfOneToken) {
  EXPECT_THAT(predicted_after({0}, Text(100'000, 5), 2), ElementsAre(5, 5));
}

using Machine = std::function<double(int64_t rows)>;

// They are bound by memory up to about 6 rows, up to 100, and never.
const Machine kTwoCores = [](int64_t rows) { return std::hypot(6.0, rows); };
const Machine kManyCores = [](int64_t rows) { return std::hypot(100.0, rows); };
const Machine kBoundByArithmetic = [](int64_t rows) { return 0.2 + rows; };

constexpr size_t kPromptLength = 300;

// How much sooner these sequences are decoded with drafts than without. Passes take a noisy time, and the
// machine slows down to half of its speed.
double speed_up(const Machine& machine, const std::vector<Text>& texts,
                std::optional<int64_t> fixed_length = {}) {
  Drafter drafter({fixed_length}, {});
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::lognormal_distribution noise(0.0, 0.05);
  const int64_t final_length = std::ssize(texts[0]);
  std::vector<int64_t> lengths(texts.size(), kPromptLength);
  double seconds = 0, plain_seconds = 0;
  while (std::ranges::max(lengths) < final_length) {
    std::vector<Decoding> batch;
    batch.reserve(texts.size());
    for (int64_t i = 0; i < std::ssize(texts); ++i) {
      batch.push_back({i, std::span(texts[i]).first(lengths[i]), final_length - lengths[i]});
    }
    const std::vector<Text> drafts = drafter.propose(batch, 64 - std::ssize(batch));
    int64_t rows = 0, tokens = 0;
    for (size_t i = 0; i < texts.size(); ++i) {
      const auto right = std::ranges::mismatch(drafts[i], std::span(texts[i]).subspan(lengths[i])).in1;
      rows += 1 + std::ssize(drafts[i]);
      tokens += 1 + (right - drafts[i].begin());
      lengths[i] += 1 + (right - drafts[i].begin());
    }
    EXPECT_LE(rows, 64);
    const double slowness = 1 + static_cast<double>(lengths[0]) / final_length;
    drafter.record_pass(std::ssize(batch), rows, tokens - std::ssize(batch),
                        machine(rows) * slowness * noise(random));
    seconds += machine(rows);
    plain_seconds += machine(std::ssize(batch)) * tokens / std::ssize(batch);
  }
  return plain_seconds / seconds;
}

// Each text is a prompt, and then copies of it, in each of which this share of the tokens is replaced.
std::vector<Text> edited(int64_t count, double share, int32_t vocabulary_size, size_t copies = 1) {
  std::mt19937_64 random(2);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::vector<Text> texts(count, Text((1 + copies) * kPromptLength));
  for (Text& text : texts) {
    for (size_t i = 0; i < text.size(); ++i) {
      const bool is_new = i < kPromptLength || std::bernoulli_distribution(share)(random);
      text[i] = is_new ? static_cast<int32_t>(random() % vocabulary_size) : text[i - kPromptLength];
    }
  }
  return texts;
}

TEST(Drafter, CostsAtMostThreePercentWhenDraftsFailOrRowsAreDear) {
  for (const int64_t sequences : {1, 16}) {
    for (const Machine& machine : {kTwoCores, kManyCores, kBoundByArithmetic}) {
      // Small vocabularies give many matches, which predict nothing.
      for (const int32_t vocabulary_size : {3, 10, 100}) {
        EXPECT_GT(speed_up(machine, edited(sequences, 1, vocabulary_size)), 0.97) << sequences;
      }
      for (const double share : {0.02, 0.3}) {
        EXPECT_GT(speed_up(machine, edited(sequences, share, 1000)), 0.97) << sequences << " " << share;
      }
    }
  }
}

TEST(Drafter, ComesWithinATenthOfTheBestFixedLength) {
  for (const Machine& machine : {kTwoCores, kManyCores}) {
    for (const double share : {0.03, 0.3}) {
      const std::vector<Text> texts = edited(1, share, 10'000, /*copies=*/10);
      double best = 0;
      for (const int64_t length : {2, 4, 8, 16, 32}) best = std::max(best, speed_up(machine, texts, length));
      EXPECT_GT(best, 1.3);
      EXPECT_GT(speed_up(machine, texts), 0.9 * best) << machine(1) << " " << share;
    }
  }
}

// Otherwise many samples of a long prompt would take memory that no limit counts.
TEST(Drafter, SearchesOnlyTheEndOfEachPromptInALargeBatch) {
  const Text near = concatenated({counting(0, 1000), {900}}), far = concatenated({counting(0, 1000), {100}});
  const auto first_drafts = [&](int64_t sequences) {
    std::vector<Decoding> batch = {{0, near, 9}};
    while (std::ssize(batch) < sequences) batch.push_back({std::ssize(batch), far, 9});
    std::vector<Text> drafts = Drafter({2}, {}).propose(batch, 4);
    drafts.resize(2);
    return drafts;
  };
  EXPECT_THAT(first_drafts(2), ElementsAre(Text{901, 902}, Text{101, 102}));
  EXPECT_THAT(first_drafts(256), ElementsAre(Text{901, 902}, Text{}));
}

TEST(DraftPlan, GivesTheRoomToTheLikeliestTokens) {
  std::vector<Draft> drafts(3);
  for (int i = 0; i < 5; ++i) {
    drafts[0].add(0, 0.8);
    drafts[2].add(0, 0.99);
  }
  EXPECT_THAT(plan_drafts(drafts, 6, PassCosts(), 0).lengths, ElementsAre(1, 0, 5));
  EXPECT_THAT(plan_drafts(drafts, 0, PassCosts(), 0).lengths, ElementsAre(0, 0, 0));
}

}  // namespace
}  // namespace shoal::inference
