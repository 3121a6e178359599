#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <vector>

#include "shoal/inference/cache_manager.h"

namespace shoal::inference {

using RequestId = int64_t;

// Says what one row of the batch's logits is for.
struct Row {
  RequestId request;
  int64_t position;  // In its sequence.
  bool yields;       // Whether it gives the next token. If not, it scores a token of the prompt.
};

struct SchedulerOutput {
  ModelInput input;
  std::vector<Row> rows;
  int64_t scored_rows = 0;
  int64_t prompt_tokens = 0;  // Includes tokens that are recomputed.
  int64_t shared_tokens = 0;  // Prefix-cache hits of the sequences that start in this batch.
  int64_t preemptions = 0;
  int64_t drafted_tokens = 0;
};

// Continuous batching with chunked prefill (Dynamic SplitFuse). It uses no tensors. A batch holds one token
// of every decoding sequence, and then chunks of prompts up to the token budget.
//
// Sequences start in order of arrival, once the cache has room for all their known tokens. If the cache runs
// out, the youngest is preempted: it loses its blocks and waits at the head of the queue. The oldest
// therefore always advances.
class Scheduler {
 public:
  explicit Scheduler(const Limits& limits) : limits_(limits), cache_(limits) {}

  // The prompt must not be empty, and the sequence must never outgrow the cache. With `scored`, each position
  // of the prompt gets a row of logits, once and in order. It shares cache blocks only with sequences of the
  // same `salt` and adapter.
  RequestId add(std::vector<int32_t> prompt, bool scored = false, std::string salt = {},
                nn::AdapterId adapter = nn::kOwnAdapter);

  // Adds another sample for the prompt of the last sequence, which must not have started. They share the
  // prompt's full blocks, as any two sequences do, and the new one gets a copy of its last, partial block.
  RequestId fork();

  // Adds a sequence that yields no token. Each of `positions` gets a row of logits, once and in order, and
  // the caller removes the sequence after the last. They must be ascending, not empty, and before the last
  // token.
  RequestId add_for_scoring(std::vector<int32_t> tokens, const std::vector<int64_t>& positions);

  void remove(RequestId id);

  // Blocks that were computed with another version of the weights are never reused. When the version changes,
  // running sequences keep their tokens and compute their keys and values again.
  void set_weight_version(int64_t version);

  // The batch is empty only if there are no sequences. The caller runs it, and then extends or removes each
  // sequence that yields a token. A chunk may read blocks that an earlier chunk of the same batch writes.
  SchedulerOutput next_batch();

  // How many drafted tokens a batch that only decodes can take.
  int64_t room_for_drafts(const SchedulerOutput& batch) const;

  // Gives each sequence of such a batch as much of its draft as fits, with a row for each drafted token. It
  // preempts nothing.
  void add_drafts(std::span<const std::vector<int32_t>> drafts, SchedulerOutput& batch);

  // Returns whether the token is the next of the sequence's draft. If so, the batch's next row yields another
  // token, and the caller extends or removes the sequence again. If not, its remaining rows mean nothing.
  bool extend(RequestId id, int32_t token);

  std::span<const int32_t> tokens(RequestId id) const { return sequences_.at(id).tokens; }
  std::string_view salt(RequestId id) const { return sequences_.at(id).salt; }

  // The tokens of its prompt that were found in the prefix cache, or 0 once it has been extended.
  int64_t shared_tokens(RequestId id) const { return sequences_.at(id).shared_tokens; }

  int64_t running() const { return std::ssize(running_); }
  int64_t waiting() const { return std::ssize(waiting_); }
  layout::CacheSize cache_in_use() const { return cache_.in_use(); }
  double cache_usage() const { return cache_.usage(); }

 private:
  struct Sequence : CachedSequence {
    RequestId id;
    std::string client_salt;
    nn::AdapterId adapter;
    RequestId original;  // The sequence that it is a fork of, or else itself.
    int64_t prompt_length;
    int64_t shared_tokens = 0;
    int64_t forked_tokens = 0;  // Those at its start that a fork need not compute.
    int64_t computed = 0;       // At least so many of its tokens are in its blocks before this batch runs.
    bool decoding = false;
    bool generates = true;
    std::deque<int64_t> unscored;  // The positions of the prompt whose logits are still needed, ascending.
    std::deque<int32_t> draft;     // The batch's drafted tokens that are neither accepted nor rejected yet.

    int64_t first_wanted() const { return unscored.empty() ? length() - 1 : unscored.front(); }
    int64_t last_wanted() const { return generates ? length() - 1 : unscored.back(); }
  };

  void set_salt(Sequence& sequence) const;
  void drop_cache(Sequence& sequence);
  void grow_running(SchedulerOutput& batch);
  bool start_next(SchedulerOutput& batch);
  void add_chunk(Sequence& sequence, int64_t budget, SchedulerOutput& batch);

  Limits limits_;
  CacheManager cache_;
  RequestId next_id_ = 0;
  int64_t weight_version_ = 0;
  std::map<RequestId, Sequence> sequences_;
  // Both lists are oldest first, and every running sequence is older than every waiting one.
  std::vector<Sequence*> running_;
  std::deque<Sequence*> waiting_;
};

}  // namespace shoal::inference
