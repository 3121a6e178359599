#include "shoal/infer/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "shoal/base/error.h"
#include "shoal/kernels/cpu/logits.h"

namespace shoal::infer {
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

void penalize(std::span<const float> logits, const Sampling& sampling, const Draw& draw,
              std::vector<float>& scores) {
  scores.assign(logits.begin(), logits.end());
  if (const float penalty = sampling.repetition_penalty; penalty != 1) {
    for (const int32_t token : draw.history) {
      scores[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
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
  for (const int64_t token : draw.banned) scores[token] = kImpossible;
}

void keep_top_k(std::span<float> scores, int64_t k) {
  if (k <= 0 || k >= std::ssize(scores)) return;
  std::vector<float> best(k);
  std::ranges::partial_sort_copy(scores, best, std::greater());
  const float kth = best.back();
  for (float& score : scores) score = score < kth ? kImpossible : score;
}

// Keeps the fewest of the likeliest that weigh `mass`, and at least one. Halving finds the last of them in
// linear time, where a sort of a whole vocabulary would cost as much as a small model's pass.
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

// Walks in the order of the ids, so that logits which differ only by rounding almost always give the same
// token.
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
  // Tokens below this weigh less together than what top-p cuts off.
  const double negligible = (1 - sampling.top_p) * total / std::ssize(scores);
  const auto least = static_cast<float>(std::max(sampling.min_p, negligible));
  Candidates candidates;
  for (int32_t token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] >= least && scores[token] > 0) candidates.push_back({scores[token], token});
  }
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p * total);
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

}  // namespace

Score score_token(std::span<const float> logits, int32_t token, int64_t likeliest) {
  scratch.resize(logits.size());
  const float largest = kernels::largest_of(logits);
  const double log_total = std::log(kernels::softmax_weights(logits, largest, 1, scratch));
  ensure(std::isfinite(log_total), kNotFinite);
  const auto normalized = [&](float logit) { return static_cast<float>(logit - largest - log_total); };
  Score score{normalized(logits[token]), best_of(logits, likeliest)};
  for (Choice& choice : score.likeliest) choice.logprob = normalized(choice.logprob);
  return score;
}

int32_t choose_token(std::span<const float> logits, const Sampling& sampling, const Draw& draw) {
  std::vector<float>& scores = scratch;
  penalize(logits, sampling, draw, scores);
  const float best = kernels::largest_of(scores);
  const auto token = static_cast<int32_t>(std::ranges::find(scores, best) - scores.begin());
  ensure(token < std::ssize(scores) && std::isfinite(best), kNotFinite);
  return sampling.temperature > 0 ? sample(scores, best, sampling, draw.uniform) : token;
}

}  // namespace shoal::infer
