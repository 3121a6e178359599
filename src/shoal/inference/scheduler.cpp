#include "shoal/inference/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shoal::inference {

RequestId Scheduler::add(std::vector<int32_t> prompt, bool scored, std::string salt, nn::AdapterId adapter) {
  const RequestId id = next_id_++;
  Sequence& sequence = sequences_[id];
  sequence.id = sequence.original = id;
  sequence.tokens = std::move(prompt);
  sequence.prompt_length = sequence.length();
  sequence.client_salt = std::move(salt);
  sequence.adapter = adapter;
  sequence.unscored.resize(scored ? sequence.length() - 1 : 0);
  std::iota(sequence.unscored.begin(), sequence.unscored.end(), 0);
  set_salt(sequence);
  waiting_.push_back(&sequence);
  return id;
}

RequestId Scheduler::fork() {
  const Sequence& last = *waiting_.back();
  Sequence& sequence = sequences_.at(add(last.tokens, /*scored=*/false, last.client_salt, last.adapter));
  sequence.original = last.original;
  sequence.forked_tokens = sequence.first_wanted();
  return sequence.id;
}

RequestId Scheduler::add_for_scoring(std::vector<int32_t> tokens, const std::vector<int64_t>& positions) {
  Sequence& sequence = sequences_.at(add(std::move(tokens)));
  sequence.generates = false;
  sequence.unscored.assign(positions.begin(), positions.end());
  return sequence.id;
}

void Scheduler::remove(RequestId id) {
  Sequence& sequence = sequences_.at(id);
  drop_cache(sequence);
  if (std::erase(running_, &sequence) == 0) std::erase(waiting_, &sequence);
  sequences_.erase(id);
}

bool Scheduler::extend(RequestId id, int32_t token) {
  Sequence& sequence = sequences_.at(id);
  sequence.decoding = true;
  sequence.shared_tokens = 0;
  if (limits_.rope_change_restarts && sequence.length() == limits_.rope_changes_after) drop_cache(sequence);
  sequence.tokens.push_back(token);
  if (sequence.draft.empty() || sequence.draft.front() != token) {
    sequence.draft.clear();
    return false;
  }
  sequence.draft.pop_front();
  cache_.accept(sequence);
  return true;
}

void Scheduler::set_weight_version(int64_t version) {
  if (std::exchange(weight_version_, version) == version) return;
  for (auto& [id, sequence] : sequences_) {
    drop_cache(sequence);
    set_salt(sequence);
  }
}

// The salt holds everything besides its tokens that two sequences must have in common to share blocks.
void Scheduler::set_salt(Sequence& sequence) const {
  sequence.salt =
      std::to_string(weight_version_) + " " + std::to_string(sequence.adapter) + " " + sequence.client_salt;
}

void Scheduler::drop_cache(Sequence& sequence) {
  cache_.release(sequence);
  sequence.decoding = false;
}

void Scheduler::grow_running(SchedulerOutput& batch) {
  for (Sequence* sequence : running_) {
    sequence->computed = sequence->cached;
    cache_.free_unneeded(*sequence);
  }
  for (size_t index = 0; index < running_.size();) {
    if (cache_.grow(*running_[index])) {
      ++index;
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
  // Forks are adjacent. One waits a batch for the sequence before it, rather than compute the same tokens.
  const Sequence* sibling = running_.empty() ? nullptr : running_.back();
  const bool copies = sibling != nullptr && sibling->original == sequence.original &&
                      cache_.may_copy(*sibling, sequence, sequence.forked_tokens);
  if (copies && sibling->computed < sequence.forked_tokens) return false;
  // Logits are not cached, so a token whose logits are wanted is always computed. Without a block left for
  // each running sequence, this one would soon be pre-empted.
  if (!cache_.admit(sequence, sequence.first_wanted(), std::ssize(running_))) return false;
  const bool has_copy =
      copies && cache_.copy_last_block(*sibling, sequence, sequence.forked_tokens, batch.input);
  sequence.computed = has_copy ? sequence.cached : 0;
  batch.shared_tokens += sequence.cached;
  if (sequence.length() == sequence.prompt_length) sequence.shared_tokens = sequence.cached;
  running_.push_back(&sequence);
  waiting_.pop_front();
  return true;
}

void Scheduler::add_chunk(Sequence& sequence, int64_t budget, SchedulerOutput& batch) {
  ModelInput& input = batch.input;
  const int64_t begin = sequence.cached;
  int64_t end = std::min(sequence.last_wanted() + 1, begin + budget - std::ssize(input.ids));
  std::deque<int64_t>& unscored = sequence.unscored;
  const int64_t rows_left = limits_.scored_rows - batch.scored_rows;
  if (rows_left < std::ssize(unscored)) end = std::min(end, unscored[rows_left]);
  end = begin + cache_.add_chunk(sequence, end, input);
  if (begin == end) return;
  input.ids.insert(input.ids.end(), sequence.tokens.begin() + begin, sequence.tokens.begin() + end);
  // Unless a change of RoPE restarts the sequence, each token keeps the frequencies that it first had.
  input.lengths.push_back(limits_.rope_change_restarts ? sequence.length() : sequence.prompt_length);
  input.adapters.push_back(sequence.adapter);
  const auto want = [&](int64_t position, bool yields) {
    input.wanted.push_back(std::ssize(input.ids) - (end - position));
    batch.rows.push_back({sequence.id, position, yields});
  };
  for (; !unscored.empty() && unscored.front() < end; unscored.pop_front()) {
    want(unscored.front(), /*yields=*/false);
    ++batch.scored_rows;
  }
  if (end == sequence.length()) want(end - 1, /*yields=*/true);
  if (!sequence.decoding) batch.prompt_tokens += end - begin;
}

SchedulerOutput Scheduler::next_batch() {
  SchedulerOutput batch;
  cache_.begin_batch();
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

int64_t Scheduler::room_for_drafts(const SchedulerOutput& batch) const {
  return std::max<int64_t>(std::min(limits_.budget, limits_.scored_rows) - std::ssize(batch.rows), 0);
}

void Scheduler::add_drafts(std::span<const std::vector<int32_t>> drafts, SchedulerOutput& batch) {
  const int64_t room = room_for_drafts(batch);
  const std::vector<Row> decoding = std::exchange(batch.rows, {});
  ModelInput& input = batch.input;
  input.ids.clear();
  for (size_t index = 0; index < decoding.size(); ++index) {
    Sequence& sequence = sequences_.at(decoding[index].request);
    int64_t count = std::min(std::ssize(drafts[index]), room - batch.drafted_tokens);
    if (limits_.rope_change_restarts && sequence.length() <= *limits_.rope_changes_after) {
      count = std::min(count, *limits_.rope_changes_after - sequence.length());
    }
    count = cache_.extend_chunk(sequence, count, index, input);
    sequence.draft.assign(drafts[index].begin(), drafts[index].begin() + count);
    input.ids.push_back(sequence.tokens.back());
    input.ids.insert(input.ids.end(), sequence.draft.begin(), sequence.draft.end());
    for (int64_t ahead = 0; ahead <= count; ++ahead) {
      batch.rows.push_back({sequence.id, decoding[index].position + ahead, /*yields=*/true});
    }
    batch.drafted_tokens += count;
  }
  input.wanted.resize(input.ids.size());
  std::iota(input.wanted.begin(), input.wanted.end(), 0);
}

}  // namespace shoal::inference
