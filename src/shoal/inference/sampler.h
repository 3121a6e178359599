#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace shoal::inference {

// Added to the last token's logit whenever the history ends with the others. There is at least one token.
struct SequenceBias {
  std::vector<int64_t> tokens;
  float bias;
};

// The settings for choosing a token. They are applied in this order, which is that of transformers.
struct Sampling {
  std::vector<SequenceBias> sequence_biases;
  float repetition_penalty = 1;
  float frequency_penalty = 0;  // These two are OpenAI's: subtracted, and only for the output's tokens.
  float presence_penalty = 0;
  std::map<int32_t, float> biases;
  int64_t no_repeat_ngram_size = 0;
  float temperature = 0;  // At 0 the best token is taken, and the filters below do not apply.
  int64_t top_k = 0;      // Off unless above 0. Ties with the k-th stay.
  double top_p = 1;
  double min_p = 0;
  double typical_p = 1;
  double epsilon_cutoff = 0;
  double eta_cutoff = 0;
};

// The inputs for choosing one token, besides the logits and the settings.
struct Draw {
  std::span<const int32_t> history;  // The prompt and the output so far.
  int64_t generated;                 // How many of those are output.
  std::vector<int64_t> banned;
  std::span<const int64_t> forced;  // If there are any, it is one of these, whatever the logits say.
  double uniform;                   // In [0, 1).
  // A grammar's mask, with a bit for each token, or empty. It overrides the settings: forced tokens that it
  // rules out are not forced, and if the bans leave none of its tokens, no penalty or ban applies.
  std::span<const uint32_t> allowed;
};

struct Choice {
  int32_t token;
  float logprob;
};

// The log-probabilities at one position, from the logits before any penalty or filter.
struct Score {
  float logprob;                  // Of the token at that position.
  std::vector<Choice> likeliest;  // Best first.
};

// Both are pure functions, and thread-safe. Logits that are not finite are an Error.
Score score_token(std::span<const float> logits, int32_t token, int64_t likeliest);
int32_t choose_token(std::span<const float> logits, const Sampling& sampling, const Draw& draw);

// The same for the softmax of logits / temperature, with no penalty or filter. The log-probabilities are
// those of that distribution.
float logprob_at(float temperature, std::span<const float> logits, int32_t token);
Choice sample_at(float temperature, std::span<const float> logits, double uniform);

}  // namespace shoal::inference
