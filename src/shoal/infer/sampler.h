#pragma once

#include <cstdint>
#include <span>

namespace shoal::infer {

// Applied in this order, which is transformers'.
struct Sampling {
  float repetition_penalty = 1;
  float temperature = 0;  // At 0 the best token is taken, and the filters below do not apply.
  int64_t top_k = 0;      // Off unless above 0. Ties with the k-th stay.
  double top_p = 1;
  double min_p = 0;
};

// What else decides one token.
struct Draw {
  std::span<const int32_t> history;  // The prompt and the output so far.
  std::span<const int64_t> banned;
  double uniform;  // In [0, 1).
};

struct Choice {
  int32_t token;
  float logprob;  // From the raw logits.
};

// A function of its arguments alone; threads may call it at once. Logits that are not finite are an Error.
Choice choose_token(std::span<const float> logits, const Sampling& sampling, const Draw& draw);

}  // namespace shoal::infer
