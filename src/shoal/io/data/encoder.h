#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "shoal/io/data/formats.h"
#include "shoal/io/data/sample.h"
#include "shoal/io/text/chat_template.h"
#include "shoal/io/text/tokenizer.h"

namespace shoal::data {

// A whole row, however long, and what encoding it showed.
struct Encoded {
  Sample sample;
  std::optional<int32_t> end_token;  // The one that its last reply teaches the model to stop with.
  bool never_ends = false;           // It has a reply, but no such token.
  bool lacks_earlier_reasoning = false;
};

// Turns rows into a model's tokens. The tokenizer and the template load on first use, since rows of ids need
// neither. Threads may share an encoder.
class Encoder {
 public:
  // A `template_file` replaces the model's own template, and is read at once.
  Encoder(fs::path model_folder, const std::optional<fs::path>& template_file);

  Encoded encode(const Example& example, TrainOn train_on = TrainOn::Responses) const;

  // With the tokenizer's start and end tokens, unless the text already spells them.
  std::vector<text::Tokenizer::Token> encode_text(std::string_view text) const;
  std::vector<int32_t> encode_prompt(std::string_view text) const;

  // The conversation up to the assistant's next turn. Here and in training, the spelling of a special token
  // stays text if it comes from a user, a tool or a document.
  std::vector<int32_t> encode_prompt(const text::Conversation& conversation,
                                     bool add_special_tokens = false) const;

  const text::Tokenizer& tokenizer() const;
  const text::ChatTemplate& chat_template() const;

 private:
  // The one way from a conversation and its rendered `text` to tokens.
  std::vector<text::Tokenizer::Token> tokenize(const text::Conversation& conversation,
                                               const std::string& text, bool has_generation_prompt,
                                               bool add_special_tokens) const;
  Encoded encode(const PlainText& plain, TrainOn train_on) const;
  Encoded encode(const Chat& chat, TrainOn train_on) const;

  fs::path model_folder_;
  mutable std::mutex loading_;
  mutable std::optional<text::Tokenizer> tokenizer_;
  mutable std::optional<text::ChatTemplate> chat_template_;
};

// `kind` is a phrase such as "token id".
void require_in_vocabulary(int64_t id, int64_t vocabulary_size, std::string_view kind);

}  // namespace shoal::data
