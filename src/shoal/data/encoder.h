#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string_view>

#include "shoal/data/formats.h"
#include "shoal/data/sample.h"
#include "shoal/text/chat_template.h"
#include "shoal/text/tokenizer.h"

namespace shoal::data {

// Turns rows into a model's tokens. The tokenizer and the template load on first use, since rows of ids need
// neither. Threads may share an encoder.
class Encoder {
 public:
  // A `template_file` replaces the model's own template, and is read at once.
  Encoder(fs::path model_folder, const std::optional<fs::path>& template_file);

  // The whole row, however long.
  Sample encode(const Example& example, TrainOn train_on = TrainOn::Responses) const;

  const text::Tokenizer& tokenizer() const;
  const text::ChatTemplate& chat_template() const;

 private:
  Sample encode(const PlainText& plain, TrainOn train_on) const;
  Sample encode(const Chat& chat, TrainOn train_on) const;

  fs::path model_folder_;
  mutable std::mutex loading_;
  mutable std::optional<text::Tokenizer> tokenizer_;
  mutable std::optional<text::ChatTemplate> chat_template_;
};

// `kind` is a phrase such as "token id".
void require_in_vocabulary(int64_t id, int64_t vocabulary_size, std::string_view kind);

}  // namespace shoal::data
