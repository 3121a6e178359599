#include "shoal/inference/draft_model.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "shoal/core/parallel.h"
#include "shoal/core/stopwatch.h"

namespace shoal::inference {

DraftModel::DraftModel(std::shared_ptr<ModelRunner> runner, const Limits& limits, const ModelInfo& main_model)
    : runner_(std::move(runner)),
      limits_(limits),
      main_vocabulary_size_(main_model.vocabulary_size),
      longest_(std::min(runner_->info().max_positions,
                        limits.rope_changes_after.value_or(runner_->info().max_positions))),
      cache_(limits),
      cost_ratio_(static_cast<double>(runner_->info().weight_bytes) / main_model.weight_bytes) {}

void DraftModel::keep_only(const std::set<RequestId>& requests) {
  for (auto& [request, sequence] : sequences_) {
    if (!requests.contains(request)) cache_.release(sequence);
  }
  std::erase_if(sequences_, [&](const auto& entry) { return !requests.contains(entry.first); });
}

std::optional<int64_t> DraftModel::follow(const Decoding& decoding) {
  Sequence& sequence = sequences_[decoding.request];
  sequence.salt = decoding.salt;
  std::vector<int32_t>& tokens = sequence.tokens;
  const auto [wrong, fresh] = std::mismatch(tokens.begin() + sequence.known, tokens.end(),
                                            decoding.tokens.begin() + sequence.known, decoding.tokens.end());
  const int64_t right = wrong - tokens.begin();
  tokens.resize(right);
  tokens.insert(tokens.end(), fresh, decoding.tokens.end());
  sequence.known = sequence.length();

  // The last token is always computed, for its logits.
  const int64_t kept = std::min({right, std::exchange(sequence.computed, 0), sequence.known - 1});
  while (sequence.cached < kept) cache_.accept(sequence);
  cache_.free_unneeded(sequence);
  const bool fits = sequence.known <= longest_ &&
                    (sequence.blocks.empty() ? cache_.admit(sequence, sequence.known - 1, /*headroom=*/0)
                                             : cache_.grow(sequence));
  if (fits) return sequence.known - sequence.cached;
  cache_.release(sequence);
  return std::nullopt;
}

// Returns whether the chunk reaches the sequence's last token.
bool DraftModel::add_chunk(Sequence& sequence, ModelInput& input) {
  int64_t begin = sequence.cached, end = sequence.length();
  if (end == sequence.known) {
    const int64_t room = std::max<int64_t>(limits_.budget - std::ssize(input.ids), 0);
    end = begin + cache_.add_chunk(sequence, std::min(end, begin + room), input);
    if (begin == end) return false;
  } else {
    // A recurrent state stays at the known tokens, so each pass runs all the guesses again.
    if (!cache_.is_recurrent()) begin = end - 1;
    if (end > longest_ || !cache_.add_draft_chunk(sequence, {begin, end}, input)) return false;
    if (!cache_.is_recurrent()) sequence.computed = end;
  }
  for (const int32_t token : std::span(sequence.tokens).subspan(begin, end - begin)) {
    input.ids.push_back(token < runner_->info().vocabulary_size ? token : 0);
  }
  input.lengths.push_back(sequence.known);
  return end == sequence.length();
}

std::optional<DraftModel::Guess> DraftModel::choose(const Decoding& decoding, std::span<const float> logits) {
  Sequence& sequence = sequences_.at(decoding.request);
  std::vector<float> resized(logits.begin(), logits.end());
  resized.resize(main_vocabulary_size_, -std::numeric_limits<float>::infinity());
  try {
    const int32_t token = decoding.reply->guess(resized, sequence.tokens, sequence.length() - sequence.known);
    const double probability = std::exp(score_token(resized, token, /*likeliest=*/0).logprob);
    sequence.tokens.push_back(token);
    return Guess{token, probability};
  } catch (const Error&) {
    return std::nullopt;  // Only the main model's logits may fail a request.
  }
}

std::vector<std::optional<DraftModel::Guess>> DraftModel::guess(std::span<const Decoding> batch,
                                                                const PassCosts& main_costs) {
  Stopwatch stopwatch;
  ModelInput input;
  std::vector<size_t> guessing;
  for (size_t index = 0; index < batch.size(); ++index) {
    if (!add_chunk(sequences_.at(batch[index].request), input)) continue;
    input.wanted.push_back(std::ssize(input.ids) - 1);
    guessing.push_back(index);
  }
  std::vector<std::optional<Guess>> guesses(batch.size());
  if (input.ids.empty()) return guesses;
  const at::Tensor logits = runner_->logits(input).contiguous();
  cache_.begin_batch();
  const int64_t width = runner_->info().vocabulary_size;
  parallel_for(std::ssize(guessing), [&](int64_t row) {
    const std::span values(logits.const_data_ptr<float>() + row * width, width);
    guesses[guessing[row]] = choose(batch[guessing[row]], values);
  });
  record_cost(input, stopwatch.lap(), main_costs);
  return guesses;
}

// The ratio of the two models' times holds when the machine's speed changes. It is averaged over about the
// last ten passes, of which a single one has limited weight.
void DraftModel::record_cost(const ModelInput& input, double seconds, const PassCosts& main_costs) {
  constexpr double kMostChange = 2;
  constexpr int64_t kAveragedPasses = 10;
  costs_.record(std::ssize(input.chunks), std::ssize(input.ids), seconds);
  if (main_costs.unit_seconds() == 0) return;
  const double change = costs_.unit_seconds() / main_costs.unit_seconds() / cost_ratio_;
  const double weight = 1.0 / static_cast<double>(std::min(++timed_passes_ + 1, kAveragedPasses));
  cost_ratio_ *= std::pow(std::clamp(change, 1 / kMostChange, kMostChange), weight);
}

}  // namespace shoal::inference
