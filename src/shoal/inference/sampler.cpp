#include "shoal/inference/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "shoal/backend/kernels/cpu/logits.h"
#include "shoal/core/error.h"

namespace shoal::inference {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();
constexpr const char* kNotFinite =
    "the model's logits are not finite; check its weights, or use --dtype bf16 or fp32 if it runs in fp16";

struct Candidate {
  float weight;  // Its probability, relative to the best token's.
  int32_t token;
};

using Candidates = std::vector<Candidate>;

bool is_likelier(const Candidate& one, const Candidate& other) {
  return one.weight > other.weight || (one.weight == other.weight && one.token < other.token);
}

double mass_of(std::span<const Candidate> candidates) {
  double mass = 0;
  for (const Candidate& candidate : candidates) mass += candidate.weight;
  return mass;
}

void bias_sequences(std::span<const SequenceBias> biases, std::span<const int32_t> history,
                    std::span<float> scores) {
  for (const auto& [tokens, bias] : biases) {
    const std::span before(tokens.begin(), tokens.end() - 1);
    if (before.size() <= history.size() && std::ranges::equal(before, history.last(before.size()))) {
      scores[tokens.back()] += bias;
    }
  }
}

void ban_repeated_ngrams(int64_t size, std::span<const int32_t> history, std::span<float> scores) {
  for (int64_t start = 0; size > 0 && start + size <= std::ssize(history); ++start) {
    if (std::ranges::equal(history.subspan(start, size - 1), history.last(size - 1))) {
      scores[history[start + size - 1]] = kImpossible;
    }
  }
}

bool allows(std::span<const uint32_t> mask, int64_t token) {
  return mask.empty() || (mask[token / 32] >> token % 32 & 1) != 0;
}

// Most words of a mask allow all of their tokens or none.
void apply_mask(std::span<const uint32_t> mask, std::span<float> scores) {
  for (size_t word = 0; word < mask.size(); ++word) {
    const std::span own = scores.subspan(32 * word, std::min<size_t>(32, scores.size() - 32 * word));
    if (mask[word] == 0) {
      std::ranges::fill(own, kImpossible);
      continue;
    }
    for (uint32_t banned = ~mask[word]; banned != 0; banned &= banned - 1) {
      if (const size_t bit = std::countr_zero(banned); bit < own.size()) own[bit] = kImpossible;
    }
  }
}

void penalize(std::span<const float> logits, const Sampling& sampling, const Draw& draw,
              std::vector<float>& scores) {
  if (std::ranges::any_of(draw.forced, [&](int64_t token) { return allows(draw.allowed, token); })) {
    scores.assign(logits.size(), kImpossible);
    for (const int64_t token : draw.forced) scores[token] = 0;
    return;
  }
  scores.assign(logits.begin(), logits.end());
  bias_sequences(sampling.sequence_biases, draw.history, scores);
  if (const float penalty = sampling.repetition_penalty; penalty != 1) {
    std::vector<bool> seen(scores.size());
    for (const int32_t token : draw.history) {
      if (!seen[token]) scores[token] = scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty;
      seen[token] = true;
    }
  }
  if (sampling.frequency_penalty != 0 || sampling.presence_penalty != 0) {
    std::vector<bool> seen(scores.size());
    for (const int32_t token : draw.history.last(draw.generated)) {
      scores[token] -= sampling.frequency_penalty + (seen[token] ? 0 : sampling.presence_penalty);
      seen[token] = true;
    }
  }
  for (const auto& [token, bias] : sampling.biases) scores[token] += bias;
  ban_repeated_ngrams(sampling.no_repeat_ngram_size, draw.history, scores);
  for (const int64_t token : draw.banned) scores[token] = kImpossible;
}

void keep_top_k(std::span<float> scores, int64_t k) {
  if (k <= 0 || k >= std::ssize(scores)) return;
  std::vector<float> best(k);
  std::ranges::partial_sort_copy(scores, best, std::greater());
  const float kth = best.back();
  for (float& score : scores) score = score < kth ? kImpossible : score;
}

// Top-p: keeps the fewest of the likeliest tokens whose weights add up to `mass`, and at least one. Repeated
// partitioning finds the last of them in linear time. Sorting the vocabulary would cost as much as a small
// model's forward pass.
void keep_nucleus(Candidates& candidates, double mass) {
  Candidates ranked = candidates;
  auto begin = ranked.begin();
  for (auto end = ranked.end(); end - begin > 1;) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, is_likelier);
    if (const double upper = mass_of({begin, middle}); upper >= mass) {
      end = middle;
    } else {
      mass -= upper;
      begin = middle;
    }
  }
  std::erase_if(candidates, [&](const Candidate& candidate) { return is_likelier(*begin, candidate); });
}

double entropy_of(const Candidates& candidates) {
  const double total = mass_of(candidates);
  double entropy = 0;
  for (const Candidate& candidate : candidates) {
    entropy -= candidate.weight / total * std::log(candidate.weight / total);
  }
  return entropy;
}

// Typical sampling: keeps the fewest tokens that hold this share of the probability, starting with those
// whose surprisal is closest to the entropy. Tokens that tie with the last are kept.
void keep_typical(Candidates& candidates, double share) {
  const double total = mass_of(candidates);
  const double entropy = entropy_of(candidates);
  const auto distance = [&](float weight) { return std::abs(std::log(weight / total) + entropy); };
  std::vector<std::pair<double, float>> ranked;
  ranked.reserve(candidates.size());
  for (const Candidate& candidate : candidates)
    ranked.emplace_back(distance(candidate.weight), candidate.weight);
  std::ranges::sort(ranked);
  auto last = ranked.begin();
  for (double mass = last->second; mass < share * total && last + 1 != ranked.end();)
    mass += (++last)->second;
  std::erase_if(candidates,
                [&](const Candidate& candidate) { return distance(candidate.weight) > last->first; });
}

// The likeliest always stays.
void drop_below(Candidates& candidates, double probability) {
  const double best = std::ranges::max(candidates, {}, &Candidate::weight).weight;
  const double least = std::min(probability * mass_of(candidates), best);
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < least; });
}

// It scans in id order, so that logits that differ only by rounding almost always give the same token.
int32_t draw_from(const Candidates& candidates, double uniform) {
  double rest = uniform * mass_of(candidates);
  for (const Candidate& candidate : candidates) {
    rest -= candidate.weight;
    if (rest < 0) return candidate.token;
  }
  return candidates.back().token;
}

int32_t sample(std::span<float> scores, float best, const Sampling& sampling, double uniform) {
  ensure(std::ranges::none_of(scores, [](float score) { return std::isnan(score); }), kNotFinite);
  keep_top_k(scores, sampling.top_k);
  const double total = kernels::softmax_weights(scores, best, sampling.temperature, scores);
  // All tokens below this weight together hold less than top-p removes, so they can be skipped.
  const double negligible = (1 - sampling.top_p) * total / std::ssize(scores);
  const auto least = static_cast<float>(std::max(sampling.min_p, negligible));
  Candidates candidates;
  for (int32_t token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] >= least && scores[token] > 0) candidates.push_back({scores[token], token});
  }
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p * total);
  if (sampling.typical_p < 1) keep_typical(candidates, sampling.typical_p);
  if (const double epsilon = sampling.epsilon_cutoff; epsilon > 0 && epsilon < 1)
    drop_below(candidates, epsilon);
  if (const double eta = sampling.eta_cutoff; eta > 0 && eta < 1) {
    drop_below(candidates, std::min(eta, std::sqrt(eta) * std::exp(-entropy_of(candidates))));
  }
  return draw_from(candidates, uniform);
}

// The `count` largest logits, best first; of equal ones, the lowest ids.
std::vector<Choice> best_of(std::span<const float> logits, int64_t count) {
  std::vector<Choice> best;
  for (int32_t token = 0; count > 0 && token < std::ssize(logits); ++token) {
    if (std::ssize(best) == count) {
      if (logits[token] <= best.back().logprob) continue;
      best.pop_back();
    }
    best.insert(std::ranges::upper_bound(best, logits[token], std::greater(), &Choice::logprob),
                {token, logits[token]});
  }
  return best;
}

thread_local std::vector<float> scratch;

// It leaves each token's probability, relative to the best token's, in `scratch`.
class Softmax {
 public:
  Softmax(std::span<const float> logits, float temperature)
      : largest_(kernels::largest_of(logits)), temperature_(temperature) {
    scratch.resize(logits.size());
    total_ = kernels::softmax_weights(logits, largest_, temperature, scratch);
    ensure(std::isfinite(std::log(total_)), kNotFinite);
  }

  double total() const { return total_; }
  float logprob(float logit) const {
    return static_cast<float>((logit - largest_) / temperature_ - std::log(total_));
  }

 private:
  float largest_, temperature_;
  double total_;
};

}  // namespace

Score score_token(std::span<const float> logits, int32_t token, int64_t likeliest) {
  const Softmax softmax(logits, 1);
  Score score{softmax.logprob(logits[token]), best_of(logits, likeliest)};
  for (Choice& choice : score.likeliest) choice.logprob = softmax.logprob(choice.logprob);
  return score;
}

float logprob_at(float temperature, std::span<const float> logits, int32_t token) {
  return Softmax(logits, temperature).logprob(logits[token]);
}

Choice sample_at(float temperature, std::span<const float> logits, double uniform) {
  const Softmax softmax(logits, temperature);
  const std::span<const float> weights = scratch;
  double rest = uniform * softmax.total();
  int32_t token = 0;
  for (; token + 1 < std::ssize(weights) && rest >= weights[token]; ++token) rest -= weights[token];
  // The total was summed in another order, so the scan may run past the last possible token.
  while (weights[token] == 0) --token;
  return {token, softmax.logprob(logits[token])};
}

int32_t choose_token(std::span<const float> logits, const Sampling& sampling, const Draw& draw) {
  std::vector<float>& scores = scratch;
  penalize(logits, sampling, draw, scores);
  apply_mask(draw.allowed, scores);
  float best = kernels::largest_of(scores);
  if (!draw.allowed.empty() && best <= std::numeric_limits<float>::lowest()) {
    scores.assign(logits.begin(), logits.end());
    apply_mask(draw.allowed, scores);
    best = kernels::largest_of(scores);
  }
  const auto token = static_cast<int32_t>(kernels::find_value(scores, best));
  ensure(best != kImpossible || !std::isfinite(kernels::largest_of(logits)),
         "the settings rule out every token; loosen no_repeat_ngram_size, bad_words_ids or suppress_tokens");
  ensure(token < std::ssize(scores) && std::isfinite(best), kNotFinite);
  return sampling.temperature > 0 ? sample(scores, best, sampling, draw.uniform) : token;
}

}  // namespace shoal::inference
