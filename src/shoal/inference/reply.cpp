#include "shoal/inference/reply.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <random>
#include <set>

#include "shoal/core/error.h"
#include "shoal/core/log.h"
#include "shoal/io/data/encoder.h"
#include "shoal/io/data/fields.h"

namespace shoal::inference {
namespace {

constexpr int64_t kTransformersTopK = 50;

std::map<int32_t, float> read_biases(const GenerationOptions& asked, int64_t vocabulary_size) {
  std::map<int32_t, float> biases;
  if (!asked.logit_bias) return biases;
  for (const auto& [key, bias] : *asked.logit_bias) {
    int32_t token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size() || token < 0) {
      reject("logit_bias has the key ", excerpt(key), ", but its keys are token ids");
    }
    data::require_in_vocabulary(token, vocabulary_size, "logit_bias id");
    biases[token] = static_cast<float>(bias);
  }
  return biases;
}

// Ids outside the vocabulary need no ban. Small models often inherit such ids from their config class.
std::vector<int64_t> within_vocabulary(const std::optional<std::vector<int64_t>>& given,
                                       int64_t vocabulary_size) {
  std::vector<int64_t> ids = given.value_or(std::vector<int64_t>());
  std::erase_if(ids, [&](int64_t id) { return id < 0 || id >= vocabulary_size; });
  return ids;
}

std::vector<int64_t> checked_ids(const std::vector<int64_t>& ids, int64_t vocabulary_size,
                                 std::string_view kind) {
  for (const int64_t id : ids) data::require_in_vocabulary(id, vocabulary_size, kind);
  return ids;
}

std::vector<SequenceBias> resolve_sequence_biases(const GenerationOptions& all, int64_t vocabulary_size) {
  constexpr float kBanned = -std::numeric_limits<float>::infinity();
  std::vector<SequenceBias> biases;
  if (all.sequence_bias) {
    // Of two biases for one sequence, the later counts.
    std::map<std::vector<int64_t>, double> distinct;
    for (const auto& [ids, bias] : *all.sequence_bias) distinct[ids] = bias;
    for (const auto& [ids, bias] : distinct) {
      biases.push_back({checked_ids(ids, vocabulary_size, "sequence_bias id"), static_cast<float>(bias)});
    }
  }
  const std::vector<int64_t> ends = within_vocabulary(all.eos_token_id, vocabulary_size);
  for (const auto& ids : all.bad_words_ids.value_or(std::vector<std::vector<int64_t>>())) {
    if (ids.size() == 1 && std::ranges::count(ends, ids.front()) > 0) continue;  // As in transformers.
    biases.push_back({checked_ids(ids, vocabulary_size, "bad_words_ids id"), kBanned});
  }
  for (const int64_t id : within_vocabulary(all.suppress_tokens, vocabulary_size))
    biases.push_back({{id}, kBanned});
  return biases;
}

Sampling resolve_sampling(const GenerationOptions& asked, const GenerationOptions& all,
                          int64_t vocabulary_size) {
  // In a request, a sampling filter implies sampling. A model's file must set do_sample explicitly.
  const bool samples = asked.do_sample.value_or(asked.has_filters() || all.do_sample.value_or(false));
  return {.sequence_biases = resolve_sequence_biases(all, vocabulary_size),
          .repetition_penalty = static_cast<float>(all.repetition_penalty.value_or(1)),
          .frequency_penalty = static_cast<float>(all.frequency_penalty.value_or(0)),
          .presence_penalty = static_cast<float>(all.presence_penalty.value_or(0)),
          .biases = read_biases(all, vocabulary_size),
          .no_repeat_ngram_size = all.no_repeat_ngram_size.value_or(0),
          .temperature = samples ? static_cast<float>(all.temperature.value_or(1)) : 0,
          .top_k = all.top_k.value_or(kTransformersTopK),
          .top_p = all.top_p.value_or(1),
          .min_p = all.min_p.value_or(0),
          .typical_p = all.typical_p.value_or(1),
          .epsilon_cutoff = all.epsilon_cutoff.value_or(0),
          .eta_cutoff = all.eta_cutoff.value_or(0)};
}

// The random key includes the prompt, so prompts with the same seed sample independently, and their order in
// a file does not matter.
RandomKey key_for(const Request& request, std::optional<int64_t> seed) {
  RandomKey key = RandomKey(seed ? *seed : std::random_device()()).with(request.sample);
  for (const int32_t token : request.prompt) key = key.with(token);
  return key;
}

std::optional<int64_t> new_token_limit(const GenerationOptions& options, int64_t prompt) {
  if (options.max_new_tokens || !options.max_length) return options.max_new_tokens;
  require(*options.max_length > prompt, "the prompt has ", prompt, " tokens, but max_length is ",
          *options.max_length, "; give --max-new-tokens");
  return *options.max_length - prompt;
}

// A length that the request gives must fit. A default one is reduced to fit the cache and the model's
// context.
int64_t resolve_max_tokens(const Request& request, const ReplyContext& context) {
  const ModelInfo& model = context.model;
  const int64_t prompt = std::ssize(request.prompt);
  const std::optional<int64_t> asked = new_token_limit(request.options, prompt);
  const int64_t needed = prompt + asked.value_or(1) - 1;  // The last token is never fed back.
  const auto demand = [&] {
    return concat("the prompt's ", prompt, " tokens", asked ? concat(" and ", *asked, " new ones") : "",
                  " need ");
  };
  if (needed > model.max_positions && (model.has_position_limit || !asked)) {
    reject(demand(), needed, " positions, but the model has ", model.max_positions, "; shorten the prompt",
           !asked ? (model.has_position_limit ? "" : ", or give --max-new-tokens to go beyond them")
                  : " or lower --max-new-tokens");
  }
  if (needed > context.cache_tokens) {
    reject(demand(), "a KV cache of ", needed, " tokens, but it holds ", context.cache_tokens,
           "; raise --kv-cache-tokens", asked ? " or lower --max-new-tokens" : "");
  }
  if (asked) return *asked;
  const int64_t room = std::min(model.max_positions, context.cache_tokens + 1) - prompt;
  return std::clamp<int64_t>(room, 1,
                             new_token_limit(context.defaults, prompt).value_or(context.cache_tokens));
}

void check_ids(const Request& request, int64_t vocabulary_size) {
  require(!request.prompt.empty(), "the prompt has no tokens; the model needs at least one to continue");
  for (const int32_t id : request.prompt) data::require_in_vocabulary(id, vocabulary_size, "token id");
  checked_ids(request.options.eos_token_id.value_or(std::vector<int64_t>()), vocabulary_size, "end token");
}

}  // namespace

Reply::Reply(const Request& request, const ReplyContext& context)
    : key_(key_for(request, request.options.seed ? request.options.seed : context.defaults.seed)),
      tokenizer_(context.tokenizer ? &*context.tokenizer : nullptr),
      top_logprobs_(request.options.top_logprobs.value_or(0)),
      grammar_(request.grammar) {
  const int64_t vocabulary_size = context.model.vocabulary_size;
  check_ids(request, vocabulary_size);
  if (context.defaults.search_error && !request.options.do_sample && !request.options.has_filters()) {
    reject(*context.defaults.search_error);
  }
  const GenerationOptions all = overlay(request.options, context.defaults);
  sampling_ = resolve_sampling(request.options, all, vocabulary_size);
  if (request.options.prompt_logprobs.value_or(false)) prompt_scores_.resize(request.prompt.size() - 1);
  max_tokens_ = resolve_max_tokens(request, context);
  min_tokens_ = all.min_new_tokens.value_or(all.min_length.value_or(0) - std::ssize(request.prompt));

  // transformers forces only the second token of a whole sequence.
  if (all.forced_bos_token_id && request.prompt.size() == 1) {
    forced_first_ = checked_ids({*all.forced_bos_token_id}, vocabulary_size, "forced_bos_token_id");
  }
  if (all.forced_eos_token_id) {
    forced_last_ = checked_ids(*all.forced_eos_token_id, vocabulary_size, "forced_eos_token_id");
  }
  banned_at_start_ = within_vocabulary(all.begin_suppress_tokens, vocabulary_size);

  if (!all.ignore_eos.value_or(false)) end_tokens_ = within_vocabulary(all.eos_token_id, vocabulary_size);
  require(min_tokens_ <= 0 || std::ssize(std::set(end_tokens_.begin(), end_tokens_.end())) < vocabulary_size,
          "every token is an end token, so the reply cannot reach its least length; name fewer");

  std::vector<std::string> stop_strings = all.stop_strings.value_or(std::vector<std::string>());
  require(context.tokenizer || stop_strings.empty(), "stop strings need a tokenizer, and the model in ",
          context.model.text_folder, " has none that Shoal can read; use --eos-token-id");
  if (context.tokenizer) {
    text_.emplace(text::Detokenizer(*context.tokenizer, request.prompt), std::move(stop_strings),
                  request.min_tokens_delay_stops ? min_tokens_ : 0);
  }
}

void Reply::score_prompt(std::span<const float> logits, std::span<const int32_t> prompt, int64_t position) {
  prompt_scores_[position] = score_token(logits, prompt[position + 1], top_logprobs_);
}

Draw Reply::draw_after(std::span<const int32_t> history, int64_t generated) const {
  Draw draw{.history = history, .generated = generated, .uniform = key_.uniform(generated)};
  if (generated < min_tokens_) draw.banned = end_tokens_;
  if (generated == std::ssize(forced_first_)) {
    draw.banned.insert(draw.banned.end(), banned_at_start_.begin(), banned_at_start_.end());
  }
  if (generated == 0) draw.forced = forced_first_;
  if (generated + 1 == max_tokens_ && !forced_last_.empty()) draw.forced = forced_last_;
  if (matcher_ && generated == generated_) draw.allowed = matcher_->allowed();
  return draw;
}

int32_t Reply::guess(std::span<const float> logits, std::span<const int32_t> history, int64_t ahead) const {
  return choose_token(logits, sampling_, draw_after(history, generated_ + ahead));
}

Output Reply::next(std::span<const float> logits, std::span<const int32_t> history) {
  if (grammar_ && !matcher_) matcher_.emplace(*grammar_, end_tokens_);
  require(!matcher_ || matcher_->allows_any(),
          "the grammar can start only with an end token; name other end tokens");
  const int32_t token = choose_token(logits, sampling_, draw_after(history, generated_));
  ++generated_;

  Output output{.token = token,
                .score = score_token(logits, token, top_logprobs_),
                .prompt_scores = std::exchange(prompt_scores_, {})};
  output.is_end_token = std::ranges::find(end_tokens_, token) != end_tokens_.end();
  if (matcher_ && !output.is_end_token) matcher_->accept(token);
  if (text_ && !output.is_end_token) {
    output.text = text_->push(token, tokenizer_->is_special(token), [this](std::string_view ending) {
      return !matcher_ || matcher_->is_complete_before(ending, *tokenizer_);
    });
  }
  output.finish = finish_after(output);
  if (text_ && output.finish) output.text += text_->rest();
  if (text_) output.special = text_->take_special(output.text.size());
  return output;
}

std::optional<Finish> Reply::finish_after(const Output& output) const {
  if (output.is_end_token || (text_ && text_->has_stopped())) return Finish::Stop;
  if (matcher_ && !matcher_->allows_any()) {
    if (matcher_->is_complete()) return Finish::Stop;  // The request has no end token.
    log_warning("a reply was cut short, because its grammar has a dead end or is too ambiguous to follow");
    return Finish::Length;
  }
  return generated_ == max_tokens_ ? std::optional(Finish::Length) : std::nullopt;
}

}  // namespace shoal::inference
