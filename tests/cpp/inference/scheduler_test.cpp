#include "shoal/inference/scheduler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <set>

#include "shoal/core/parallel.h"
#include "shoal/core/random.h"

namespace shoal::inference {
namespace {

using layout::kBlockTokens;
using ::testing::ElementsAre;
using Tokens = std::vector<int32_t>;

// Stands in for the model. A token's "keys" are a digest of all that real ones depend on: its prefix,
// which RoPE was in force, the adapter and the weights' version. The next token follows from the digests that
// a chunk reads through its blocks.
class PretendModel {
 public:
  explicit PretendModel(const Limits& limits) : limits_(limits) {}

  // The next token of each wanted row.
  Tokens run(const inference::ModelInput& input) {
    std::set<int64_t> written, written_sliding;
    check_states(input);
    copy_blocks(input.block_copies, cache_);
    copy_blocks(input.sliding_block_copies, sliding_cache_);
    std::vector<uint64_t> seen;  // For each token, a digest of every key that it attends to.
    for (size_t index = 0; index < input.chunks.size(); ++index) {
      const layout::PagedChunk& chunk = input.chunks[index];
      EXPECT_EQ(std::ssize(chunk.blocks), ceil_div(chunk.cached + chunk.count, kBlockTokens));
      std::vector<uint64_t> keys;
      uint64_t digest = first_digest(input.adapters[index]);
      for (int64_t position = 0; position < chunk.cached + chunk.count; ++position) {
        const int64_t slot = chunk.blocks[position / kBlockTokens] * kBlockTokens + position % kBlockTokens;
        EXPECT_LT(slot, limits_.cache.blocks * kBlockTokens);
        const bool is_new = position >= chunk.cached;
        if (is_new) {
          EXPECT_TRUE(written.insert(slot).second) << "two chunks write one slot";
          cache_[slot] = key_of(digest, input.ids[seen.size()], input.lengths[index]);
        }
        digest = RandomKey(digest).bits(cache_.at(slot));
        if (is_new) seen.push_back(digest);
        keys.push_back(cache_.at(slot));
      }
      if (limits_.window) run_sliding_layer(chunk, input.sliding_blocks.at(index), keys, written_sliding);
      if (limits_.cache.states > 0) run_recurrent_layer(chunk, keys);
    }
    Tokens next;
    for (const int64_t place : input.wanted) next.push_back(token_of(seen[place]));
    return next;
  }

  // The same with no cache at all.
  int32_t next_alone(std::span<const int32_t> tokens, nn::AdapterId adapter) const {
    uint64_t digest = first_digest(adapter);
    for (const int32_t token : tokens) {
      digest = RandomKey(digest).bits(key_of(digest, token, std::ssize(tokens)));
    }
    return token_of(digest);
  }

  int64_t blocks_ever_used() const { return cache_.empty() ? 0 : cache_.rbegin()->first / kBlockTokens + 1; }

  int64_t weight_version = 0;

 private:
  static void copy_blocks(const std::vector<int64_t>& pairs, std::map<int64_t, uint64_t>& cache) {
    for (size_t i = 0; i < pairs.size(); i += 2) {
      for (int64_t at = 0; at < kBlockTokens; ++at) {
        cache[pairs[i + 1] * kBlockTokens + at] = cache[pairs[i] * kBlockTokens + at];
      }
    }
  }

  // These two store the same keys as the full layer, and must find them again.
  void run_sliding_layer(const layout::PagedChunk& chunk, const Tokens& table,
                         const std::vector<uint64_t>& keys, std::set<int64_t>& written) {
    ASSERT_EQ(table.size(), chunk.blocks.size());
    ASSERT_LT(std::ranges::max(table), limits_.cache.sliding_blocks);
    for (int64_t at = std::max<int64_t>(chunk.cached + 1 - *limits_.window, 0); at < std::ssize(keys); ++at) {
      const int64_t slot = table[at / kBlockTokens] * kBlockTokens + at % kBlockTokens;
      if (at < chunk.cached) {
        ASSERT_EQ(sliding_cache_[slot], keys[at]) << "a key inside the window was lost";
        read_sliding_.insert(slot);
      } else {
        ASSERT_TRUE(written.insert(slot).second) << "two chunks write one slot";
        ASSERT_FALSE(read_sliding_.contains(slot)) << "a chunk overwrites what an earlier one reads";
        sliding_cache_[slot] = keys[at];
      }
    }
  }

  void run_recurrent_layer(const layout::PagedChunk& chunk, const std::vector<uint64_t>& keys) {
    ASSERT_EQ(chunk.read_state == layout::kZeroState, chunk.cached == 0);
    if (chunk.replayed > 0) {
      ASSERT_EQ(states_[chunk.read_state], keys[chunk.cached - chunk.replayed - 1]);
      states_[chunk.read_state] = replayable_.at(chunk.read_state).at(chunk.replayed - 1);
    }
    if (chunk.cached > 0) ASSERT_EQ(states_[chunk.read_state], keys[chunk.cached - 1]) << "the wrong state";
    ASSERT_LT(chunk.write_state, limits_.cache.states);
    if (chunk.write_state == layout::kDiscardedState) {
      deferred_[chunk.read_state].assign(keys.begin() + chunk.cached, keys.end());
    } else {
      states_[chunk.write_state] = keys.back();
    }
  }

  void check_states(const inference::ModelInput& input) {
    read_sliding_.clear();
    replayable_ = std::exchange(deferred_, {});
    if (limits_.cache.states == 0) return;
    for (const layout::PagedChunk& writer : input.chunks) {
      for (const layout::PagedChunk& other : input.chunks) {
        if (&other == &writer || writer.write_state == layout::kDiscardedState) continue;
        EXPECT_NE(other.read_state, writer.write_state);
        EXPECT_NE(other.write_state, writer.write_state);
      }
    }
  }

  uint64_t first_digest(nn::AdapterId adapter) const { return RandomKey(weight_version).bits(adapter + 1); }
  uint64_t key_of(uint64_t before, int64_t token, int64_t length) const {
    return RandomKey(before).with(token).bits(length > limits_.rope_changes_after.value_or(length) ? 1 : 0);
  }
  static int32_t token_of(uint64_t digest) { return static_cast<int32_t>(digest % 1000); }

  Limits limits_;
  std::map<int64_t, uint64_t> cache_, sliding_cache_, states_;
  std::set<int64_t> read_sliding_;                                  // In this batch.
  std::map<int32_t, std::vector<uint64_t>> deferred_, replayable_;  // By slot, from this batch and the last.
};

// Requests that arrive, share prefixes and are cancelled at random, under random limits.
class Simulation {
 public:
  explicit Simulation(int seed)
      : random_(seed), limits_(draw_limits()), scheduler_(limits_), model_(limits_) {}

  void run() {
    for (int arrivals = 25; arrivals > 0 || !live_.empty();) {
      for (; arrivals > 0 && (live_.empty() || between(0, 2) == 0); --arrivals) add();
      step();
      if (::testing::Test::HasFailure()) return;
      if (!live_.empty() && between(0, 60) == 0) {
        remove(std::next(live_.begin(), between(0, live_.size() - 1))->first);
      }
    }
    scheduler_.next_batch();
    const auto [blocks, sliding_blocks, states] = scheduler_.cache_in_use();
    EXPECT_THAT((std::vector{blocks, sliding_blocks, states}), ::testing::Each(0));
  }

  int64_t preemptions = 0;
  int64_t shared_tokens = 0;
  int64_t copies = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;

 private:
  struct Live {
    Tokens tokens;
    int64_t final_length;
    int64_t next_row;  // The position whose logits are due.
    nn::AdapterId adapter;
  };

  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }

  Limits draw_limits() {
    Limits limits{.cache = {between(1, 14)},
                  .spare = {between(0, 5), between(0, 5), between(0, 3)},
                  .budget = between(1, 40)};
    limits.sequences = between(1, std::min<int64_t>(limits.budget, 8));
    limits.prompt_budget = limits.budget + between(0, 1) * between(1, 50);
    limits.scored_rows = between(1, 30);
    if (between(0, 1) == 0) {
      limits.window = between(1, 50);
      limits.cache.sliding_blocks =
          std::min(limits.cache.blocks, blocks_in_window(*limits.window) + between(0, 9));
    }
    if (between(0, 2) == 0) limits.cache.states = limits.sequences + between(1, 4);
    if (between(0, 2) == 0) limits.rope_changes_after = between(1, 70);
    limits.rope_change_restarts = limits.rope_changes_after.has_value();
    return limits;
  }

  // A prompt starts as an earlier sequence did, or with a few patterns whose blocks recur at other depths.
  void add() {
    const int64_t longest = std::min<int64_t>(limits_.cache.blocks * kBlockTokens, 90);
    Tokens prompt = between(0, 1) == 0 ? last_finished_ : Tokens();
    const int64_t length = between(1, longest);
    while (std::ssize(prompt) < length) prompt.insert(prompt.end(), kBlockTokens / 2, between(0, 4) / 4);
    prompt.resize(length);
    const bool scored = !limits_.rope_changes_after && between(0, 3) == 0;
    const nn::AdapterId adapter = between(0, 9) == 0 ? between(-1, 2) : 0;
    live_[scheduler_.add(prompt, scored, "", adapter)] = {
        prompt, between(length, std::min(longest, length + 40)) + 1, scored ? 0 : length - 1, adapter};
    for (int64_t forks = between(0, 4) == 0 ? between(1, 3) : 0; forks > 0; --forks) {
      live_[scheduler_.fork()] = {prompt, between(length, std::min(longest, length + 40)) + 1, length - 1,
                                  adapter};
    }
  }

  void remove(RequestId id) {
    scheduler_.remove(id);
    last_finished_ = live_.at(id).tokens;
    live_.erase(id);
  }

  // Most drafts are right up to some token. They may be longer than the batch or the cache allows.
  void add_drafts(SchedulerOutput& batch) {
    std::vector<Tokens> drafts;
    for (const Row& row : batch.rows) {
      const Live& live = live_.at(row.request);
      Tokens tokens = live.tokens;
      for (int64_t count = between(0, 8); count > 0; --count) {
        tokens.push_back(model_.next_alone(tokens, live.adapter) + (between(0, 5) == 0 ? 1 : 0));
      }
      drafts.emplace_back(tokens.begin() + std::ssize(live.tokens), tokens.end());
    }
    scheduler_.add_drafts(drafts, batch);
    drafted_tokens += batch.drafted_tokens;
    EXPECT_LE(std::ssize(batch.rows), batch.drafted_tokens > 0 ? limits_.scored_rows : limits_.sequences);
  }

  void check_budget(const SchedulerOutput& batch) const {
    const int64_t tokens = std::ssize(batch.input.ids);
    EXPECT_GT(tokens, 0) << "deadlock";
    EXPECT_LE(tokens, batch.prompt_tokens == tokens ? limits_.prompt_budget : limits_.budget);
    const int64_t yielding = std::ranges::count(batch.rows, true, &Row::yields);
    EXPECT_LE(yielding - batch.drafted_tokens, limits_.sequences);
    EXPECT_LE(std::ssize(batch.rows) - yielding, limits_.scored_rows);
  }

  void step() {
    if (between(0, 300) == 0) {
      scheduler_.set_weight_version(++model_.weight_version);
      passes_without_oldest_ = 0;
    }
    SchedulerOutput batch = scheduler_.next_batch();
    if (batch.prompt_tokens == 0 && between(0, 3) == 0) add_drafts(batch);
    check_budget(batch);
    preemptions += batch.preemptions;
    shared_tokens += batch.shared_tokens;
    copies += std::ssize(batch.input.sliding_block_copies) / 2;

    // Starvation: the oldest gains a token of its prompt in every pass, and is never set back.
    const auto& [oldest, state] = *live_.begin();
    passes_without_oldest_ =
        std::ranges::count(batch.rows, oldest, &Row::request) > 0 ? 0 : passes_without_oldest_ + 1;
    if (std::exchange(oldest_, oldest) != oldest) passes_without_oldest_ = 0;
    EXPECT_LT(passes_without_oldest_, std::ssize(state.tokens));

    const Tokens next = model_.run(batch.input);
    ASSERT_EQ(next.size(), batch.rows.size());
    std::optional<RequestId> finished;  // Its remaining rows are of rejected tokens.
    for (size_t row = 0; row < next.size(); ++row) {
      const auto [request, position, yields] = batch.rows[row];
      if (request == finished) continue;
      Live& live = live_.at(request);
      ASSERT_EQ(position, live.next_row++);
      ASSERT_EQ(yields, position + 1 == std::ssize(live.tokens));
      ASSERT_EQ(next[row], model_.next_alone(std::span(live.tokens).first(position + 1), live.adapter))
          << "a chunk saw the wrong prefix";
      if (!yields) continue;
      live.tokens.push_back(next[row]);
      if (std::ssize(live.tokens) == live.final_length) {
        remove(request);
      } else if (scheduler_.extend(request, next[row])) {
        ++accepted_tokens;
        ASSERT_EQ(batch.rows.at(row + 1).request, request);
        continue;
      }
      finished = request;
    }
  }

  std::mt19937_64 random_;
  Limits limits_;
  Scheduler scheduler_;
  PretendModel model_;
  std::map<RequestId, Live> live_;
  Tokens last_finished_;
  RequestId oldest_ = 0;
  int64_t passes_without_oldest_ = 0;
};

TEST(Scheduler, GivesEverySequenceItsSoloTokens) {
  int64_t preemptions = 0;
  int64_t shared_tokens = 0;
  int64_t copies = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
  for (int seed = 0; seed < 700 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Simulation simulation(seed);
    simulation.run();
    preemptions += simulation.preemptions;
    shared_tokens += simulation.shared_tokens;
    copies += simulation.copies;
    drafted_tokens += simulation.drafted_tokens;
    accepted_tokens += simulation.accepted_tokens;
  }
  EXPECT_GT(preemptions, 50);
  EXPECT_GT(shared_tokens, 10000);
  EXPECT_GT(copies, 50);
  EXPECT_GT(accepted_tokens, 10000);
  EXPECT_GT(drafted_tokens - accepted_tokens, 10000);
}

TEST(Scheduler, ComputesAPromptOnceForItsForks) {
  for (const int64_t length : {1, 5, 16, 17, 45}) {
    Scheduler scheduler({.cache = {40}, .sequences = 4, .budget = 64, .prompt_budget = 64});
    scheduler.add(Tokens(length, 7));
    for (int forks = 0; forks < 3; ++forks) scheduler.fork();
    int64_t prompt_tokens = 0;
    while (scheduler.waiting() > 0) {
      const SchedulerOutput batch = scheduler.next_batch();
      prompt_tokens += batch.prompt_tokens;
      for (const Row& row : batch.rows) scheduler.extend(row.request, 1);
    }
    EXPECT_EQ(prompt_tokens, length + 3) << "a fork computes only the last token, for its logits";
  }
}

TEST(Scheduler, ScoresOnlyTheChosenPositionsAndStopsAtTheLast) {
  Scheduler scheduler({.cache = {20}, .sequences = 4, .budget = 40, .prompt_budget = 40, .scored_rows = 3});
  const RequestId first = scheduler.add_for_scoring(Tokens(30, 1), {4, 9});
  scheduler.add_for_scoring(Tokens(12, 2), {0, 7, 10});
  const SchedulerOutput full = scheduler.next_batch();
  EXPECT_EQ(full.input.ids.size(), 10 + 7);
  EXPECT_EQ(full.input.wanted, (std::vector<int64_t>{4, 9, 10}));
  EXPECT_EQ(full.input.lengths, (std::vector<int64_t>{30, 12}));
  scheduler.remove(first);
  const SchedulerOutput rest = scheduler.next_batch();
  EXPECT_EQ(rest.input.ids.size(), 4);
  EXPECT_EQ(rest.input.wanted, (std::vector<int64_t>{0, 3}));
  EXPECT_EQ(rest.scored_rows, 2);
}

std::vector<int64_t> counts_of(const SchedulerOutput& batch) {
  std::vector<int64_t> counts;
  counts.reserve(batch.input.chunks.size());
  for (const layout::PagedChunk& chunk : batch.input.chunks) counts.push_back(chunk.count);
  return counts;
}

constexpr Limits kRoomy = {
    .cache = {100}, .spare = {100, 100, 100}, .sequences = 8, .budget = 10, .prompt_budget = 50};

TEST(Scheduler, PutsDecodesFirstAndFillsTheBudgetWithChunks) {
  Scheduler scheduler(kRoomy);
  const RequestId first = scheduler.add(Tokens(3, 1));
  scheduler.add(Tokens(60, 2));
  scheduler.add(Tokens(20, 3));
  EXPECT_THAT(counts_of(scheduler.next_batch()), ElementsAre(3, 47));
  scheduler.extend(first, 7);
  EXPECT_THAT(counts_of(scheduler.next_batch()), ElementsAre(1, 9));
  scheduler.extend(first, 7);
  EXPECT_THAT(counts_of(scheduler.next_batch()), ElementsAre(1, 4, 5));
}

TEST(Scheduler, SharesWithinAPassButComputesEveryLastToken) {
  Scheduler scheduler(kRoomy);
  for (const int length : {32, 32, 33}) scheduler.add(Tokens(length, 1));
  EXPECT_THAT(counts_of(scheduler.next_batch()), ElementsAre(32, 16, 1));
  EXPECT_EQ(scheduler.cache_in_use().blocks, 4);
}

TEST(Scheduler, SharesNothingPastAChangeOfRope) {
  Limits limits = kRoomy;
  limits.rope_changes_after = 20;
  limits.prompt_budget = 100;
  Scheduler scheduler(limits);
  for (const int length : {21, 20, 20, 21}) scheduler.add(Tokens(length, 1));
  EXPECT_THAT(counts_of(scheduler.next_batch()), ElementsAre(21, 20, 4, 21));
}

TEST(Scheduler, TouchesFewMoreBlocksThanItUses) {
  Limits limits = kRoomy;
  limits.spare.blocks = 4;
  Scheduler scheduler(limits);
  PretendModel model(limits);
  const auto serve = [&](int32_t token) {
    const RequestId id = scheduler.add(Tokens(2 * kBlockTokens + 1, token));
    const SchedulerOutput batch = scheduler.next_batch();
    model.run(batch.input);
    scheduler.remove(id);
    return batch.shared_tokens;
  };
  for (int32_t token = 0; token < 30; ++token) serve(token);
  EXPECT_LE(model.blocks_ever_used(), 3 + limits.spare.blocks);
  EXPECT_EQ(serve(29), 2 * kBlockTokens);
  EXPECT_EQ(serve(0), 0);
}

// Runs batches until the sequence yields a token, and removes it. Returns the tokens found in the cache.
int64_t run_prompt(Scheduler& scheduler, const Tokens& prompt) {
  const RequestId id = scheduler.add(prompt);
  int64_t shared = 0;
  for (bool yields = false; !yields;) {
    const SchedulerOutput batch = scheduler.next_batch();
    shared += batch.shared_tokens;
    yields = !batch.rows.empty();
  }
  scheduler.remove(id);
  return shared;
}

Tokens joined(Tokens start, int64_t count, int32_t token) {
  start.insert(start.end(), count, token);
  return start;
}

TEST(Scheduler, FreesBlocksBehindTheWindowAndStillSharesAConversation) {
  Limits limits = kRoomy;
  limits.window = 20;
  limits.cache.sliding_blocks = 7;
  Scheduler scheduler(limits);
  const RequestId id = scheduler.add(Tokens(700, 1));
  while (scheduler.tokens(id).size() < 800) {
    const SchedulerOutput batch = scheduler.next_batch();
    EXPECT_EQ(batch.preemptions, 0);
    if (batch.prompt_tokens == 0) EXPECT_LE(scheduler.cache_in_use().sliding_blocks, 3);
    if (!batch.rows.empty()) scheduler.extend(id, 1);
  }
  scheduler.remove(id);
  EXPECT_EQ(run_prompt(scheduler, joined(Tokens(800, 1), 30, 2)), 784);
  EXPECT_EQ(run_prompt(scheduler, joined(Tokens(300, 1), 30, 2)), 0);
}

TEST(Scheduler, SharesAcceptedTokensAndNoRejectedOne) {
  Limits limits = kRoomy;
  limits.budget = limits.scored_rows = 50;
  Scheduler scheduler(limits);
  const RequestId id = scheduler.add(Tokens(9, 1));
  scheduler.next_batch();
  scheduler.extend(id, 1);
  SchedulerOutput batch = scheduler.next_batch();
  scheduler.add_drafts(std::vector<Tokens>{Tokens(30, 1)}, batch);
  for (int accepted = 0; accepted < 21; ++accepted) EXPECT_TRUE(scheduler.extend(id, 1));
  EXPECT_FALSE(scheduler.extend(id, 2));
  scheduler.next_batch();
  EXPECT_EQ(scheduler.cache_in_use().blocks, 2);
  scheduler.remove(id);
  EXPECT_EQ(run_prompt(scheduler, Tokens(40, 1)), 16);
}

TEST(Scheduler, ReportsTheUsageOfTheFullerPool) {
  Limits limits = kRoomy;
  limits.window = 20;
  limits.cache.sliding_blocks = 4;
  Scheduler scheduler(limits);
  scheduler.add(Tokens(3 * kBlockTokens, 1));
  scheduler.next_batch();
  EXPECT_EQ(scheduler.cache_usage(), 0.75);
}

TEST(Scheduler, SamplesOfOnePromptWaitForItsSnapshot) {
  Limits limits = kRoomy;
  limits.cache.states = 9;
  limits.prompt_budget = 500;
  Scheduler scheduler(limits);
  for (int i = 0; i < 3; ++i) scheduler.add(Tokens(100, 1));
  EXPECT_THAT(counts_of(scheduler.next_batch()), ElementsAre(80));
  EXPECT_THAT(counts_of(scheduler.next_batch()), ElementsAre(20, 20, 20));
}

TEST(Scheduler, SavesAStateWherePromptsBranch) {
  Limits limits = kRoomy;
  limits.cache.states = 9;
  Scheduler scheduler(limits);
  const Tokens system(70, 1);
  EXPECT_EQ(run_prompt(scheduler, joined(system, 60, 2)), 0);
  EXPECT_EQ(run_prompt(scheduler, joined(system, 60, 3)), 0);
  EXPECT_EQ(run_prompt(scheduler, joined(system, 60, 4)), 64);
  // The next turn of the first conversation, in which the last five tokens of its prompt have changed.
  EXPECT_EQ(run_prompt(scheduler, joined(joined(system, 55, 2), 40, 5)), 112);
}

TEST(Scheduler, EvictsARecomputedPrefixFromItsEnd) {
  Limits limits = kRoomy;
  limits.cache.states = 9;
  limits.spare.blocks = 7;
  Scheduler scheduler(limits);
  const Tokens system(70, 1);
  run_prompt(scheduler, joined(system, 60, 2));
  run_prompt(scheduler,
             joined(system, 60, 3));  // It finds the blocks but no state, so it computes them again.
  run_prompt(scheduler, Tokens(160, 9));
  EXPECT_EQ(run_prompt(scheduler, joined(system, 60, 4)), 64);
}

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kGiB = 1 << 30;

inference::ModelInfo facts_of(int64_t weights, int64_t multiplies) {
  return {.dtype = DType::Fp16,
          .vocabulary_size = 151936,
          .max_positions = 32768,
          .weight_bytes = 2 * weights,
          .weight_count = weights,
          .multiplies_per_token = multiplies,
          .cache_bytes = {kBlockTokens * 192 << 10}};
}

TEST(Limits, FollowFromTheModelAndTheMachine) {
  const inference::ModelInfo dense = facts_of(kGiB, kGiB);
  const Limits slow = choose_limits(dense, {}, {.threads = 2, .memory_bytes = 16 * kGiB});
  const Limits fast = choose_limits(dense, {}, {.threads = 16, .memory_bytes = 16 * kGiB});
  EXPECT_LT(slow.budget, fast.budget);
  EXPECT_LT(fast.budget, fast.prompt_budget);
  EXPECT_LE(fast.sequences * dense.vocabulary_size * 4, 48 << 20);
  const int64_t cache_bytes = dense.bytes_of(slow.cache);
  EXPECT_GT(cache_bytes, 10 * kGiB);
  EXPECT_LT(cache_bytes, 14 * kGiB);

  const Limits experts =
      choose_limits(facts_of(7 * kGiB, kGiB), {}, {.threads = 2, .memory_bytes = 16 * kGiB});
  EXPECT_EQ(slow.budget, 64);
  EXPECT_EQ(experts.budget, 7 * 16);
}

// The sizes are in KiB: of one token in the layers without and with a window, and of one state.
inference::ModelInfo model_with_cache(layout::CacheSize kib, std::optional<int64_t> window, int64_t context) {
  inference::ModelInfo model = facts_of(kGiB, kGiB);
  model.cache_bytes = {kBlockTokens * kib.blocks << 10, kBlockTokens * kib.sliding_blocks << 10,
                       kib.states << 10};
  model.window = window;
  model.max_positions = context;
  return model;
}

const std::map<std::string, inference::ModelInfo> kRealModels = {
    {"Mistral-7B", model_with_cache({0, 128}, 4096, 32768)},
    {"Phi-3-mini-4k", model_with_cache({0, 384}, 2047, 4096)},
    {"Phi-3-mini-128k", model_with_cache({0, 384}, 262144, 131072)},
    {"OLMo-3-7B", model_with_cache({128, 384}, 4096, 65536)},
    {"gpt-oss-20b", model_with_cache({24, 24}, 128, 131072)},
    {"Gemma-3-27B", model_with_cache({80, 416}, 1024, 131072)},
    {"Qwen3-Next", model_with_cache({24, 0, 77184}, std::nullopt, 262144)}};

// The limits on a machine that leaves `bytes` for the cache.
Limits limits_within(const inference::ModelInfo& model, int64_t bytes) {
  const int64_t memory = model.weight_bytes + 300 * kMiB + bytes / 4 * 5;
  return choose_limits(model, {}, {.threads = 2, .memory_bytes = memory});
}

void check_pools(const inference::ModelInfo& model, int64_t bytes) {
  const Limits limits = limits_within(model, bytes);
  const auto [blocks, sliding_blocks, states] = limits.cache;
  // Only the smallest cache, of 4,096 tokens, may exceed the memory.
  EXPECT_LE(model.bytes_of(limits.cache), std::max(bytes, model.bytes_of({256, 256, states})));
  // Freeing behind the window must never leave a sequence less room than it would have had without.
  const int64_t without_freeing = (bytes - model.bytes_of({.states = states})) / model.bytes_of({1, 1});
  EXPECT_GE(blocks, std::min(without_freeing * 99 / 100, model.max_positions / kBlockTokens));
  if (model.cache_bytes.states > 0) EXPECT_GT(states, limits.sequences);
  if (model.window && sliding_blocks < blocks) {
    EXPECT_GE(sliding_blocks, blocks_in_window(*model.window) + limits.prompt_budget / kBlockTokens);
  }
}

TEST(Limits, FitEveryPoolOfRealModelsInTheMemory) {
  for (const auto& [name, model] : kRealModels) {
    for (int64_t mib = 0; mib < 300'000 && !HasFailure(); mib += 10 + mib / 100) {
      SCOPED_TRACE(name + " in " + std::to_string(mib) + " MiB");
      check_pools(model, mib * kMiB);
    }
  }
}

TEST(Limits, HoldAWholeContextThatWouldNotFitWithoutFreeing) {
  for (const auto& [name, gib] : {std::pair{"Mistral-7B", 1}, {"Gemma-3-27B", 21}, {"gpt-oss-20b", 4}}) {
    const inference::ModelInfo& model = kRealModels.at(name);
    EXPECT_GE(limits_within(model, gib * kGiB).cache.blocks * kBlockTokens, model.max_positions) << name;
  }
}

TEST(Limits, KeepNoMoreSparesForAWindowThatNoSequenceOutgrows) {
  const inference::ModelInfo& model = kRealModels.at("Phi-3-mini-128k");
  EXPECT_LE(model.bytes_of(limits_within(model, 20 * kGiB).spare), 32 * kMiB);
}

TEST(Limits, CountADraftModel) {
  const inference::ModelInfo model = facts_of(kGiB, kGiB), draft = model_with_cache({24}, std::nullopt, 8192);
  const auto [own, drafts] =
      choose_limits_with_draft(model, draft, {}, {.threads = 2, .memory_bytes = 14 * kGiB});
  EXPECT_LE(model.bytes_of(own.cache) + draft.bytes_of(drafts.cache), 8 * kGiB);
  EXPECT_GE(drafts.cache.blocks, own.cache.blocks * 9 / 10);
  EXPECT_THROW(choose_limits_with_draft(model, draft, {}, {.threads = 2, .memory_bytes = 3 * kGiB}),
               InputError);
}

TEST(Limits, KeepWhatTheUserChose) {
  const Limits limits = choose_limits(facts_of(kGiB, kGiB), {.cache_tokens = 33, .batch_tokens = 5},
                                      {.threads = 2, .memory_bytes = 16 * kGiB});
  EXPECT_EQ(limits.cache.blocks, 3);
  EXPECT_THAT((std::vector{limits.budget, limits.prompt_budget, limits.sequences}), ::testing::Each(5));
}

}  // namespace
}  // namespace shoal::inference
