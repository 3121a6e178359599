#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shoal/core/random.h"
#include "shoal/inference/model_runner.h"
#include "shoal/inference/options.h"
#include "shoal/inference/reply_text.h"
#include "shoal/inference/sampler.h"
#include "shoal/io/grammar/matcher.h"

namespace shoal::inference {

struct Request {
  std::vector<int32_t> prompt;
  GenerationOptions options;  // Already checked. Empty settings come from the model's files.
  int64_t sample = 0;         // Tells apart several samples for one prompt and seed.
  std::string cache_salt;     // Only requests with the same one share the prefix cache.
  // Whether the minimum length also delays stop strings, as in vLLM. In transformers it delays only end
  // tokens.
  bool min_tokens_delay_stops = false;
  nn::AdapterId adapter = nn::kOwnAdapter;
  // From the context's compiler, or null. A reply that ends with Finish::Stop matches it.
  grammar::GrammarPtr grammar;
};

enum class Finish { Stop, Length };

// As MII and OpenAI spell it.
constexpr std::string_view name_of(Finish finish) { return finish == Finish::Stop ? "stop" : "length"; }

// One more token of a reply.
struct Output {
  int32_t token;
  Score score;
  std::string text;           // May be empty, or come from earlier tokens. An end token has none.
  std::vector<bool> special;  // For each byte of the text, whether it came from a special token.
  std::optional<Finish> finish;
  bool is_end_token = false;         // A stop string also gives Finish::Stop.
  std::vector<Score> prompt_scores;  // On request, in the first output: for all prompt tokens but the first.
  int64_t cached_tokens = 0;         // In the first output: the prompt's tokens that the prefix cache had.

  std::string shown_text(bool skip_special_tokens) const {
    return skip_special_tokens ? without_special(text, special) : text;
  }
};

// What all the replies of one engine share.
struct ReplyContext {
  const ModelInfo& model;
  GenerationOptions defaults;
  std::optional<text::Tokenizer> tokenizer;  // Without one, replies have no text.
  int64_t cache_tokens;
  grammar::Compiler grammars{tokenizer, model.vocabulary_size};  // Copies share its cache.
};

// Decides each token of one request, and when it ends. Nothing here depends on any other request.
class Reply {
 public:
  // A request that cannot be served is an InputError. The context outlives the reply.
  Reply(const Request& request, const ReplyContext& context);

  // For `prompt_logprobs`: `logits` are those of the prompt's token at `position`, and score the one after
  // it. Threads may give different positions at once.
  void score_prompt(std::span<const float> logits, std::span<const int32_t> prompt, int64_t position);

  // `history` is the prompt and the output so far, and `logits` are those of its last token.
  Output next(std::span<const float> logits, std::span<const int32_t> history);

  int64_t tokens_left() const { return max_tokens_ - generated_; }

  // For a draft model: the token that next() would choose from these logits, with the same random number,
  // after the `ahead` drafted tokens with which `history` ends. A grammar limits only the first guess.
  int32_t guess(std::span<const float> logits, std::span<const int32_t> history, int64_t ahead) const;

 private:
  Draw draw_after(std::span<const int32_t> history, int64_t generated) const;
  std::optional<Finish> finish_after(const Output& output) const;

  Sampling sampling_;
  RandomKey key_;
  int64_t min_tokens_;
  int64_t max_tokens_;
  std::vector<int64_t> end_tokens_;
  std::vector<int64_t> forced_first_, forced_last_;  // If not empty, the tokens allowed at that position.
  std::vector<int64_t> banned_at_start_;             // For the first token that is not forced.
  const text::Tokenizer* tokenizer_;                 // Null if there is none.
  int64_t top_logprobs_;
  std::vector<Score> prompt_scores_;
  std::optional<ReplyText> text_;
  grammar::GrammarPtr grammar_;
  std::optional<grammar::Matcher> matcher_;  // Made for the first token, since checking a request needs none.
  int64_t generated_ = 0;
};

}  // namespace shoal::inference
