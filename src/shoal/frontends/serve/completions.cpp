#include <algorithm>

#include "shoal/frontends/serve/constraint.h"
#include "shoal/frontends/serve/openai.h"

namespace shoal::serve {
namespace {

int64_t characters_in(std::string_view text) {
  return std::ranges::count_if(text, [](uint8_t byte) { return (byte & 0xC0) != 0x80; });
}

// Computes the character offset at which each token starts in the decoded text.
class Offsets {
 public:
  Offsets(const std::optional<text::Tokenizer>& tokenizer, std::span<const int32_t> before, int64_t start)
      : settled_(start) {
    if (tokenizer) detokenizer_.emplace(*tokenizer, before);
  }

  // A token that `is_skipped` adds nothing to the text.
  int64_t place(int32_t token, bool is_skipped = false) {
    if (!detokenizer_) return last_;
    // Text that the detokenizer holds back precedes this token, except for an incomplete character.
    constexpr std::string_view kIncomplete = "\uFFFD";
    std::string unsettled = detokenizer_->pending();
    const int64_t earlier = characters_in(unsettled);
    while (unsettled.ends_with(kIncomplete)) unsettled.resize(unsettled.size() - kIncomplete.size());
    last_ = std::max(last_, settled_ + characters_in(unsettled));
    const int64_t added = characters_in(detokenizer_->push(token));
    settled_ += is_skipped ? earlier : added;
    return last_;
  }

 private:
  std::optional<text::Detokenizer> detokenizer_;
  int64_t settled_;
  int64_t last_ = 0;
};

struct Prompt {
  std::vector<int32_t> ids;
  std::string text;              // The text to echo.
  std::vector<int64_t> offsets;  // Where each token starts in it.
};

Prompt prompt_of_text(const std::string& text, bool add_special_tokens, const ServedModel& model) {
  Prompt prompt{.text = text};
  size_t bytes = 0;
  int64_t characters = 0;
  const data::Encoder& encoder = model.encoder;
  for (const auto& token : add_special_tokens ? encoder.encode_text(text)
                                              : encoder.tokenizer().encode_with_offsets(text, false)) {
    const size_t begin = std::max(token.begin, bytes);
    characters += characters_in(std::string_view(text).substr(bytes, begin - bytes));
    bytes = begin;
    prompt.ids.push_back(token.id);
    prompt.offsets.push_back(characters);
  }
  return prompt;
}

Prompt read_prompt(const Json& given, const Body& body, const ServedModel& model) {
  if (given.is_string()) return prompt_of_text(given, body.flag("add_special_tokens", true), model);
  const auto is_id = [&](const Json& id) {
    return id.is_number_unsigned() && id.get<double>() < model.engine.model.vocabulary_size;
  };
  if (!given.is_array() || !std::all_of(given.begin(), given.end(), is_id)) {
    body.refuse("prompt", concat("it must be a string, a list of token ids from 0 to ",
                                 model.engine.model.vocabulary_size - 1, ", or a list of either"));
  }
  return {.ids = given};
}

// Fills in the text and offsets of a prompt that was given as token ids.
void add_text(Prompt& prompt, const ServedModel& model) {
  if (model.engine.tokenizer) prompt.text = model.engine.tokenizer->decode(prompt.ids);
  Offsets offsets(model.engine.tokenizer, {}, 0);
  for (const int32_t id : prompt.ids) prompt.offsets.push_back(offsets.place(id));
}

class CompletionFormat final : public OpenAiFormat {
 public:
  struct Style {
    bool echoes;
    bool has_logprobs;
    bool generates;  // False for `max_tokens` 0, which drops the token that the engine always gives.
  };

  CompletionFormat(const Body& body, const ServedModel& model, const Style& style)
      : OpenAiFormat({"cmpl-", "text_completion", "text_completion"}, body, model), style_(style) {}

  void add_choices(Prompt prompt, int64_t count) {
    count_prompt(std::ssize(prompt.ids));
    if (style_.echoes && prompt.offsets.empty()) add_text(prompt, model());
    const Offsets offsets(model().engine.tokenizer, prompt.ids,
                          style_.echoes ? characters_in(prompt.text) : 0);
    const auto echo = style_.echoes ? std::make_shared<const Prompt>(std::move(prompt)) : nullptr;
    choices_.insert(choices_.end(), count, {echo, offsets});
  }

  Json chunk(int64_t sequence, const inference::Output& output) override {
    Choice& choice = choices_[sequence];
    std::string text;
    Json logprobs;
    if (style_.has_logprobs) {
      for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) {
        logprobs[key] = Json::array();
      }
    }
    if (const std::shared_ptr<const Prompt> echo = std::exchange(choice.echo, nullptr)) {
      text = echo->text;
      for (size_t at = 0; style_.has_logprobs && at < echo->ids.size(); ++at) {
        add_token(logprobs, echo->ids[at], at == 0 ? nullptr : &output.prompt_scores[at - 1],
                  echo->offsets[at]);
      }
    }
    Json finish = name_of(inference::Finish::Length);
    if (style_.generates) {
      count_output();
      text += output.shown_text(skips_special_tokens());
      finish = output.finish ? Json(name_of(*output.finish)) : Json();
      if (style_.has_logprobs) {
        const std::optional<text::Tokenizer>& tokenizer = model().engine.tokenizer;
        const bool is_skipped = skips_special_tokens() && tokenizer && tokenizer->is_special(output.token);
        add_token(logprobs, output.token, &output.score, choice.offsets.place(output.token, is_skipped));
      }
    }
    return {
        {"index", sequence}, {"text", text}, {"finish_reason", finish}, {"logprobs", std::move(logprobs)}};
  }

 private:
  struct Choice {
    std::shared_ptr<const Prompt> echo;  // Null after the first chunk.
    Offsets offsets;
  };

  // `score` is null for a prompt's first token, which nothing predicts.
  void add_token(Json& logprobs, int32_t token, const inference::Score* score, int64_t offset) const {
    const std::string spelling = token_text(model(), token);
    Json top;
    if (score != nullptr) {
      for (const auto& [other, logprob] : score->likeliest) {
        top.emplace(token_text(model(), other), finite_logprob(logprob));
      }
      top.emplace(spelling, finite_logprob(score->logprob));
    }
    logprobs["tokens"].push_back(spelling);
    logprobs["token_logprobs"].push_back(score != nullptr ? Json(finite_logprob(score->logprob)) : Json());
    logprobs["top_logprobs"].push_back(std::move(top));
    logprobs["text_offset"].push_back(offset);
  }

  Style style_;
  std::vector<Choice> choices_;
};

}  // namespace

ParsedRequest read_completion(const Body& body, const ServedModel& model) {
  constexpr int64_t kOpenAiMaxTokens = 16;
  inference::Request request = read_openai_request(body, model);
  inference::GenerationOptions& options = request.options;
  const bool echoes = body.flag("echo");
  const std::optional<int64_t> asked = read_max_tokens(body, echoes ? 0 : 1);
  refuse_chat_fields(body);
  // Clients that also use the chat route send false here.
  if (const Json* logprobs = body.find("logprobs"); logprobs != nullptr && *logprobs != false) {
    options.top_logprobs = body.integer("logprobs", 0, inference::kMostTopLogprobs);
  }
  options.prompt_logprobs = echoes && options.top_logprobs;

  const Json& given = body.get("prompt");
  const bool is_list = given.is_array() && !given.empty() && !given.front().is_number();
  const std::span<const Json> prompts(is_list ? &given.front() : &given, is_list ? given.size() : 1);
  const int64_t samples = read_sample_count(body, model, std::ssize(prompts));

  ParsedRequest parsed{.streams = body.flag("stream")};
  if (auto answer = read_answer_format(body.value("response_format"), "response_format", body)) {
    parsed.constraint = [&model, answer = std::move(*answer)](const std::function<void()>& poll,
                                                              std::string_view cache_salt) {
      return compile_format(model, {answer.field}, poll, cache_salt, [&] { return answer.format; });
    };
  }
  auto format = std::make_unique<CompletionFormat>(
      body, model, CompletionFormat::Style{echoes, options.top_logprobs.has_value(), asked != 0});
  for (const Json& item : prompts) {
    Prompt prompt = read_prompt(item, body, model);
    options.max_new_tokens =
        std::max<int64_t>(resolve_max_new_tokens(model, std::ssize(prompt.ids), asked, kOpenAiMaxTokens), 1);
    request.prompt = prompt.ids;
    parsed.add_samples(request, samples);
    format->add_choices(std::move(prompt), samples);
  }
  parsed.format = std::move(format);
  return parsed;
}

}  // namespace shoal::serve
