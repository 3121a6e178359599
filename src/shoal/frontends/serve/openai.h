#pragma once

#include <string>

#include "shoal/frontends/serve/protocols.h"

// The parts that OpenAI's completions and chat protocols share.
namespace shoal::serve {

// Reads the settings that all of a body's sequences share, which excludes the prompt and length. It also
// rejects unsupported fields.
inference::Request read_openai_request(const Body& body, const ServedModel& model);

// Throws an ApiError for a field that asks for something unsupported. A value that changes nothing is
// accepted, because clients send their defaults.
void refuse_unsupported_fields(const Body& body);

// Does the same for the fields that need a chat template, which /v1/completions does not use.
void refuse_chat_fields(const Body& body);

// Returns the end tokens that the model's files list, without any that are outside its vocabulary.
std::vector<int64_t> own_end_tokens(const ServedModel& model);

// Reads `n`, the number of replies to each of the prompts.
int64_t read_sample_count(const Body& body, const ServedModel& model, int64_t prompts);

// Reads max_tokens under any of its names.
std::optional<int64_t> read_max_tokens(const Body& body, int64_t least);

// Returns `prefix` followed by random hexadecimal digits.
std::string new_id(std::string_view prefix);

// JSON has no infinity.
inline float finite_logprob(float logprob) { return std::max(logprob, -9999.0F); }

// Returns a token's text if that is valid UTF-8, and otherwise a form such as "bytes:\xe2\x80".
std::string token_text(const ServedModel& model, int32_t token);

// Wraps choices in OpenAI's response object, and counts the tokens for `usage`.
class OpenAiFormat : public ChunkFormat {
 public:
  struct Names {
    const char* id_prefix;
    const char* response;
    const char* event;
  };

  OpenAiFormat(const Names& names, const Body& body, const ServedModel& model);

  void count_prompt(int64_t tokens) { prompt_tokens_ += tokens; }

  Json event(Json chunk) const override;
  Json last_event() const override;
  Json response(Json answers) const override;

 protected:
  const ServedModel& model() const { return model_; }
  bool skips_special_tokens() const { return skips_special_tokens_; }
  void count_output() { ++completion_tokens_; }

 private:
  Json envelope(const char* object, Json choices) const;
  Json usage() const;

  Names names_;
  const ServedModel& model_;
  std::string id_;
  std::time_t created_ = std::time(nullptr);
  bool streams_usage_;
  bool repeats_usage_;  // Every event includes the usage.
  bool skips_special_tokens_;
  int64_t prompt_tokens_ = 0;
  int64_t completion_tokens_ = 0;
};

}  // namespace shoal::serve
