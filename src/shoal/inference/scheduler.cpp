#include "shoal/inference/scheduler.h"

#include <algorithm>
#include <utility>

#include "shoal/core/parallel.h"

namespace shoal::inference {

using layout::kBlockTokens;

int64_t Scheduler::Sequence::missing_blocks() const {
  return ceil_div(length(), kBlockTokens) - std::ssize(blocks);
}

BlockTokens Scheduler::Sequence::block_tokens(int64_t index) const {
  return BlockTokens(&tokens[index * kBlockTokens], kBlockTokens);
}

RequestId Scheduler::add(std::vector<int32_t> prompt, bool scored, std::string salt, nn::AdapterId adapter) {
  const RequestId id = next_id_++;
  const int64_t first_wanted = scored ? 0 : std::ssize(prompt) - 1;
  waiting_.push_back(&(sequences_[id] = {.id = id,
                                         .tokens = std::move(prompt),
                                         .salt = std::move(salt),
                                         .adapter = adapter,
                                         .next_wanted = first_wanted}));
  return id;
}

void Scheduler::remove(RequestId id) {
  Sequence& sequence = sequences_.at(id);
  drop_cache(sequence);
  if (std::erase(running_, &sequence) == 0) std::erase(waiting_, &sequence);
  sequences_.erase(id);
}

void Scheduler::extend(RequestId id, int32_t token) {
  Sequence& sequence = sequences_.at(id);
  sequence.decoding = true;
  if (limits_.rope_change_restarts && sequence.length() == limits_.rope_changes_after) drop_cache(sequence);
  sequence.tokens.push_back(token);
}

void Scheduler::set_weight_version(int64_t version) {
  if (std::exchange(weight_version_, version) == version) return;
  for (Sequence* sequence : running_) drop_cache(*sequence);
}

// Everything besides its tokens that two sequences must have in common to share blocks.
std::string Scheduler::cache_key(const Sequence& sequence) const {
  return std::to_string(weight_version_) + " " + std::to_string(sequence.adapter) + " " + sequence.salt;
}

bool Scheduler::may_share(const Sequence& sequence) const {
  return sequence.length() <= limits_.rope_changes_after.value_or(sequence.length());
}

// Logits are not cached, so a token whose logits are wanted is always computed.
void Scheduler::share_prefix(Sequence& sequence) {
  while (may_share(sequence) && sequence.cached + kBlockTokens <= sequence.next_wanted) {
    const auto shared = blocks_.share(sequence.prefix, sequence.block_tokens(std::ssize(sequence.blocks)),
                                      cache_key(sequence));
    if (!shared) return;
    sequence.blocks.push_back(shared->block);
    sequence.prefix = shared->prefix;
    sequence.cached += kBlockTokens;
  }
}

// The last block is released first, so that eviction removes a prefix from its end and the start stays
// usable.
void Scheduler::drop_cache(Sequence& sequence) {
  for (; !sequence.blocks.empty(); sequence.blocks.pop_back()) blocks_.release(sequence.blocks.back());
  sequence.cached = 0;
  sequence.prefix = kEmptyPrefix;
  sequence.decoding = false;
}

void Scheduler::grow_running(SchedulerOutput& batch) {
  for (size_t index = 0; index < running_.size();) {
    Sequence& sequence = *running_[index];
    if (sequence.missing_blocks() == 0) {
      ++index;
    } else if (blocks_.available() > 0) {
      sequence.blocks.push_back(blocks_.take());
    } else {
      drop_cache(*running_.back());
      waiting_.push_front(running_.back());
      running_.pop_back();
      ++batch.preemptions;
    }
  }
}

bool Scheduler::start_next(SchedulerOutput& batch) {
  if (waiting_.empty() || std::ssize(running_) == limits_.sequences) return false;
  Sequence& sequence = *waiting_.front();
  share_prefix(sequence);
  // Without a block left for each running sequence, this one would soon be pre-empted.
  if (blocks_.available() < sequence.missing_blocks() + std::ssize(running_)) {
    drop_cache(sequence);
    return false;
  }
  while (sequence.missing_blocks() > 0) sequence.blocks.push_back(blocks_.take());
  batch.shared_tokens += sequence.cached;
  running_.push_back(&sequence);
  waiting_.pop_front();
  return true;
}

void Scheduler::add_chunk(Sequence& sequence, int64_t budget, SchedulerOutput& batch) {
  ModelInput& input = batch.input;
  const int64_t begin = sequence.cached;
  int64_t end = std::min(sequence.length(), begin + budget - std::ssize(input.ids));
  const int64_t scored_end = sequence.next_wanted + limits_.scored_rows - batch.scored_rows;
  if (scored_end < sequence.length() - 1) end = std::min(end, scored_end);
  if (begin == end) return;
  input.ids.insert(input.ids.end(), sequence.tokens.begin() + begin, sequence.tokens.begin() + end);
  input.chunks.push_back(
      {.cached = begin,
       .count = end - begin,
       .blocks = {sequence.blocks.begin(), sequence.blocks.begin() + ceil_div(end, kBlockTokens)}});
  input.lengths.push_back(sequence.length());
  input.adapters.push_back(sequence.adapter);
  for (int64_t& position = sequence.next_wanted; position < end; ++position) {
    const bool yields = position + 1 == sequence.length();
    input.wanted.push_back(std::ssize(input.ids) - (end - position));
    batch.rows.push_back({sequence.id, position, yields});
    if (!yields) ++batch.scored_rows;
  }
  if (!sequence.decoding) batch.prompt_tokens += end - begin;

  sequence.cached = end;
  for (int64_t index = begin / kBlockTokens; index < end / kBlockTokens && may_share(sequence); ++index) {
    sequence.prefix = blocks_.publish(sequence.blocks[index], sequence.prefix, sequence.block_tokens(index),
                                      cache_key(sequence));
  }
}

SchedulerOutput Scheduler::next_batch() {
  SchedulerOutput batch;
  grow_running(batch);
  for (Sequence* sequence : running_) {
    if (sequence->decoding) add_chunk(*sequence, limits_.budget, batch);
  }
  const int64_t budget = batch.input.ids.empty() ? limits_.prompt_budget : limits_.budget;
  for (Sequence* sequence : running_) {
    if (!sequence->decoding) add_chunk(*sequence, budget, batch);
  }
  while (std::ssize(batch.input.ids) < budget && batch.scored_rows < limits_.scored_rows &&
         start_next(batch)) {
    add_chunk(*running_.back(), budget, batch);
  }
  return batch;
}

}  // namespace shoal::inference
