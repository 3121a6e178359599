#include "shoal/inference/drafter.h"

#include <algorithm>
#include <set>
#include <utility>

namespace shoal::inference {
namespace {

// Sequences share a prompt's KV blocks but not its index, which takes about 160 bytes a token. So one that
// starts to decode indexes only its share of this many tokens. A large batch has little use for drafts
// anyway.
constexpr int64_t kIndexedPromptTokens = 128 << 10;

// Whether to run the draft model once more is judged by the best of this many further passes.
constexpr int64_t kGuessesAhead = 4;

// A reply is expected to go on for as long as it has so far, plus this many tokens.
constexpr int64_t kUsualReplyTokens = 128;
constexpr double kUsualTokensPerPass = 2;

// While the draft model is not worth running, it gets this share of the time to show that that has changed.
constexpr double kProbeShare = 0.0125;

}  // namespace

Drafter::Drafter(const Speculation& speculation, const ModelInfo& main_model)
    : fixed_length_(speculation.draft_tokens) {
  if (speculation.draft_model) model_.emplace(speculation.draft_model, speculation.draft_limits, main_model);
}

void Drafter::load() {
  if (model_) model_->load();
}

std::vector<std::vector<int32_t>> Drafter::propose(std::span<const Decoding> batch, int64_t room) {
  if (is_plain_pass_due()) room = 0;
  forget_others(batch);
  std::vector<Draft> drafts;
  drafts.reserve(batch.size());
  for (const Decoding& decoding : batch) {
    drafts.push_back(look_up(decoding, learn_from(decoding, std::ssize(batch))));
  }
  const double spent = model_ && room > 0 ? draft_with_model(batch, room, drafts) : 0;

  const DraftPlan plan = plan_drafts(drafts, room, costs_, spent);
  std::vector<std::vector<int32_t>> proposed;
  for (size_t index = 0; index < drafts.size(); ++index) {
    std::vector<int32_t>& tokens = proposed.emplace_back(std::move(drafts[index].tokens));
    tokens.resize(fixed_length_ ? std::min(std::ssize(tokens), room) : plan.lengths[index]);
    room -= std::ssize(tokens);
  }
  return proposed;
}

void Drafter::record_pass(int64_t sequences, int64_t rows, int64_t accepted, double seconds) {
  costs_.record(sequences, rows, seconds);
  rejected_ =
      rows == sequences ? 0 : rejected_ + static_cast<double>(rows - sequences - accepted) / sequences;
}

// Only a pass without drafts shows what they cost. One is due whenever enough rows have been wasted, which is
// soon at first and then ever later.
bool Drafter::is_plain_pass_due() {
  constexpr double kLongestInterval = 1024;
  if (fixed_length_ || rejected_ < most_rejected_) return false;
  most_rejected_ = std::min(3 * rejected_, kLongestInterval);
  return true;
}

void Drafter::forget_others(std::span<const Decoding> batch) {
  std::set<RequestId> requests;
  for (const Decoding& decoding : batch) requests.insert(decoding.request);
  std::erase_if(sequences_, [&](const auto& entry) { return !requests.contains(entry.first); });
  if (model_) model_->keep_only(requests);
}

// Each new token shows whether its prediction was right, even if that was never verified. So prompt lookup's
// acceptance is known without trying any draft.
Drafter::Sequence& Drafter::learn_from(const Decoding& decoding, int64_t sequences) {
  const std::span<const int32_t> tokens = decoding.tokens;
  if (!sequences_.contains(decoding.request)) {
    sequences_.emplace(decoding.request, Sequence{PromptLookup(tokens, kIndexedPromptTokens / sequences),
                                                  Acceptance(&acceptance_), std::ssize(tokens)});
  }
  Sequence& sequence = sequences_.at(decoding.request);
  PromptLookup& lookup = sequence.lookup;
  int64_t position = lookup.size();
  for (const auto& [token, probability] : std::exchange(sequence.guesses, {})) {
    const bool is_right = tokens[position++] == token;
    sequence.acceptance.record(Acceptance::of_guess(probability), is_right);
    sequence.acceptance.record(Acceptance::of_any_guess(), is_right);
    if (!is_right || position == std::ssize(tokens)) break;
  }
  for (; lookup.size() < std::ssize(tokens); lookup.advance(tokens)) {
    const auto [next, length] = lookup.match();
    if (length == 0) continue;
    sequence.acceptance.record(Acceptance::of_match(length), tokens[next] == tokens[lookup.size()]);
  }
  return sequence;
}

// A pass yields one token more than it accepts.
int64_t Drafter::longest_draft(const Decoding& decoding) const {
  return std::min(fixed_length_.value_or(kMostDraftTokens), decoding.tokens_left - 1);
}

Draft Drafter::look_up(const Decoding& decoding, const Sequence& sequence) const {
  Draft draft;
  int64_t length = sequence.lookup.match().length;
  for (const int32_t token : sequence.lookup.predict(decoding.tokens, longest_draft(decoding))) {
    draft.add(token, sequence.acceptance.rate(Acceptance::of_match(length++)));
  }
  return draft;
}

// Replaces drafts with the model's, and returns the time that this is taken to have cost.
double Drafter::draft_with_model(std::span<const Decoding> batch, int64_t room, std::vector<Draft>& drafts) {
  const std::vector<Candidate> all = find_candidates(batch, drafts);
  if (all.empty()) return 0;
  std::vector<Draft> guessed = drafts;
  for (const Candidate& candidate : all) guessed[candidate.index] = {};
  double rate = plan_drafts(drafts, room, costs_, 0).rate, spent = cost_of_catching_up(batch, all);
  bool has_run = false;
  for (std::vector<Candidate> candidates = all; !candidates.empty(); has_run = true) {
    if (!fixed_length_) {
      const DraftPlan plan = plan_further_guesses(batch, candidates, guessed, room, spent);
      std::erase_if(candidates, [&](const Candidate& candidate) {
        return plan.lengths[candidate.index] <= std::ssize(guessed[candidate.index].tokens);
      });
      if (plan.rate <= rate || candidates.empty()) break;
    }
    spent += model_->cost(std::ssize(candidates));
    add_guesses(batch, candidates, guessed);
    rate = plan_drafts(guessed, room, costs_, spent).rate;
  }
  if (!has_run) probe(batch, all);
  for (const Candidate& candidate : all) {
    if (!guessed[candidate.index].tokens.empty()) drafts[candidate.index] = guessed[candidate.index];
  }
  return has_run ? spent : 0;
}

// Prompt lookup costs nothing, so it keeps the sequences for which it is as good.
std::vector<Drafter::Candidate> Drafter::find_candidates(std::span<const Decoding> batch,
                                                         std::span<const Draft> drafts) {
  std::vector<Candidate> candidates;
  for (size_t index = 0; index < batch.size(); ++index) {
    const std::optional<int64_t> unread = model_->follow(batch[index]);
    if (!unread || longest_draft(batch[index]) == 0) continue;
    const std::vector<double>& chances = drafts[index].chances;
    const double chance = sequences_.at(batch[index].request).acceptance.rate(Acceptance::of_any_guess());
    if (fixed_length_ || chances.empty() || chances.front() < chance) candidates.push_back({index, *unread});
  }
  return candidates;
}

// The draft model reads a prompt once, so that time is spread over the passes that the reply has left.
double Drafter::cost_of_catching_up(std::span<const Decoding> batch,
                                    std::span<const Candidate> candidates) const {
  double cost = 0;
  for (const auto& [index, unread] : candidates) {
    const Decoding& decoding = batch[index];
    const int64_t generated = std::ssize(decoding.tokens) - sequences_.at(decoding.request).first_length;
    const int64_t expected = std::min(decoding.tokens_left, generated + kUsualReplyTokens);
    cost += (model_->cost(unread) - model_->cost(1)) * kUsualTokensPerPass / static_cast<double>(expected);
  }
  return cost;
}

// The best plan to expect if the draft model goes on for these candidates.
DraftPlan Drafter::plan_further_guesses(std::span<const Decoding> batch,
                                        std::span<const Candidate> candidates, std::vector<Draft> drafts,
                                        int64_t room, double spent) const {
  DraftPlan best{.rate = 0};
  for (int64_t ahead = 0; ahead < kGuessesAhead; ++ahead) {
    for (const Candidate& candidate : candidates) {
      const Decoding& decoding = batch[candidate.index];
      Draft& draft = drafts[candidate.index];
      if (std::ssize(draft.tokens) == longest_draft(decoding)) continue;
      draft.add(0, sequences_.at(decoding.request).acceptance.rate(Acceptance::of_any_guess()));
    }
    spent += model_->cost(std::ssize(candidates));
    if (DraftPlan plan = plan_drafts(drafts, room, costs_, spent); plan.rate > best.rate)
      best = std::move(plan);
  }
  return best;
}

// Runs the draft model once, and drops the candidates whose drafts can grow no further.
void Drafter::add_guesses(std::span<const Decoding> batch, std::vector<Candidate>& candidates,
                          std::vector<Draft>& drafts) {
  std::vector<Decoding> chosen;
  chosen.reserve(candidates.size());
  for (const Candidate& candidate : candidates) chosen.push_back(batch[candidate.index]);
  const std::vector<std::optional<DraftModel::Guess>> guesses = model_->guess(chosen, costs_);
  std::vector<Candidate> growing;
  for (size_t i = 0; i < chosen.size(); ++i) {
    if (!guesses[i]) continue;
    Sequence& sequence = sequences_.at(chosen[i].request);
    sequence.guesses.push_back(*guesses[i]);
    Draft& draft = drafts[candidates[i].index];
    draft.add(guesses[i]->token, sequence.acceptance.rate(Acceptance::of_guess(guesses[i]->probability)));
    if (std::ssize(draft.tokens) < longest_draft(chosen[i])) growing.push_back(candidates[i]);
  }
  candidates = std::move(growing);
}

// Makes one guess, which is not verified but compared with the next token.
void Drafter::probe(std::span<const Decoding> batch, std::span<const Candidate> candidates) {
  probe_allowance_ += kProbeShare * costs_.relative(std::ssize(batch));
  std::vector cheapest = {std::ranges::min(candidates, {}, &Candidate::unread)};
  const double cost = model_->cost(cheapest.front().unread);
  if (cost > probe_allowance_) return;
  probe_allowance_ -= cost;
  std::vector<Draft> unused(batch.size());
  add_guesses(batch, cheapest, unused);
}

}  // namespace shoal::inference
