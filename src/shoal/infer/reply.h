#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shoal/base/random.h"
#include "shoal/infer/options.h"
#include "shoal/infer/reply_text.h"
#include "shoal/infer/sampler.h"
#include "shoal/model/predictor.h"

namespace shoal::infer {

struct Request {
  std::vector<int32_t> prompt;
  GenerationOptions options;  // Checked. What they leave open comes from the model's files.
  int64_t sample = 0;         // Tells apart several samples for one prompt and seed.
};

enum class Finish { Stop, Length };

// As MII and OpenAI spell it.
constexpr std::string_view name_of(Finish finish) { return finish == Finish::Stop ? "stop" : "length"; }

// One more token of a reply.
struct Output {
  int32_t token;
  Score score;
  std::string text;  // May be empty, or come from earlier tokens. An end token has none.
  std::optional<Finish> finish;
  std::vector<Score> prompt_scores;  // With the first output, if asked for: of all the prompt but its start.
};

// What all the replies of one engine share.
struct ReplyContext {
  const model::PredictorFacts& model;
  GenerationOptions defaults;
  std::optional<text::Tokenizer> tokenizer;  // Without one, replies have no text.
  int64_t cache_tokens;
};

// Decides each token of one request, and when it ends. Nothing here depends on any other request.
class Reply {
 public:
  // A request that cannot be served is an InputError.
  Reply(const Request& request, const ReplyContext& context);

  // For `prompt_logprobs`: `logits` are those of the prompt's token at `position`, and score the one after
  // it. Threads may give different positions at once.
  void score_prompt(std::span<const float> logits, std::span<const int32_t> prompt, int64_t position);

  // `history` is the prompt and the output so far, and `logits` are those of its last token.
  Output next(std::span<const float> logits, std::span<const int32_t> history);

 private:
  Sampling sampling_;
  RandomKey key_;
  int64_t min_tokens_;
  int64_t max_tokens_;
  std::vector<int64_t> end_tokens_;
  int64_t top_logprobs_;
  std::vector<Score> prompt_scores_;
  std::optional<ReplyText> text_;
  int64_t generated_ = 0;
};

}  // namespace shoal::infer
