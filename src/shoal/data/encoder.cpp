#include "shoal/data/encoder.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "shoal/base/error.h"

namespace shoal::data {
namespace {

void append(Sample& sample, int32_t id, bool train) {
  sample.ids.push_back(id);
  sample.labels.push_back(train ? id : kIgnoredLabel);
}

}  // namespace

Encoder::Encoder(fs::path model_folder, const std::optional<fs::path>& template_file)
    : model_folder_(std::move(model_folder)) {
  if (template_file) chat_template_ = text::ChatTemplate::from_file(*template_file, model_folder_);
}

Sample Encoder::encode(const Example& example, TrainOn train_on) const {
  if (const auto* plain = std::get_if<PlainText>(&example.content)) return encode(*plain, train_on);
  if (const auto* chat = std::get_if<Chat>(&example.content)) return encode(*chat, train_on);
  if (train_on != TrainOn::Responses) {
    reject("--train-on ", name_of(train_on),
           " needs text or messages, but the row has \"input_ids\"; drop the flag, and give \"labels\"");
  }
  return std::get<Sample>(example.content);
}

const text::Tokenizer& Encoder::tokenizer() const {
  const std::scoped_lock lock(loading_);
  if (!tokenizer_) tokenizer_.emplace(model_folder_);
  return *tokenizer_;
}

const text::ChatTemplate& Encoder::chat_template() const {
  const std::scoped_lock lock(loading_);
  if (!chat_template_) chat_template_ = text::ChatTemplate::of_model(model_folder_);
  require(chat_template_.has_value(), "a conversation needs a chat template, and the model in ",
          model_folder_, " has none; give one with --chat-template, or use an instruction-tuned model");
  return *chat_template_;
}

// Prompt and completion are tokenized as one text, which is how the model meets them in use. A token that
// straddles the two is trained: it is the first that the model has to produce.
Sample Encoder::encode(const PlainText& plain, TrainOn train_on) const {
  const std::optional<int32_t> end_token = tokenizer().end_token();
  require(end_token.has_value(), "the model in ", model_folder_,
          " names no end token to append; set \"eos_token\" in its tokenizer_config.json");
  Sample sample;
  bool train = plain.prompt_bytes == 0 || train_on == TrainOn::All;
  for (const auto& token : tokenizer().encode_with_offsets(plain.text, /*add_special_tokens=*/true)) {
    train = train || token.end > plain.prompt_bytes;
    append(sample, token.id, train);
  }
  if (sample.ids.empty() || sample.ids.back() != *end_token) append(sample, *end_token, true);
  sample.labels.back() = *end_token;
  return sample;
}

Sample Encoder::encode(const Chat& chat, TrainOn train_on) const {
  if (chat.conversation().messages.empty()) return {};
  const auto [text, spans] = chat_template().render_marked(chat.conversation());
  const std::vector<bool> trained = chat.trained_turns(train_on);
  // A template's own generation blocks need not match the turns, which matters only if some are left out.
  const bool every_turn = std::ranges::count(trained, false) == 0;
  require(every_turn || spans.size() == trained.size(), "only some of the ", trained.size(),
          " assistant turns are to be trained, but the chat template has ", spans.size(),
          " generation blocks for them; give it one for each turn");

  Sample sample;
  size_t turn = 0;
  for (const auto& token : tokenizer().encode_with_offsets(text, /*add_special_tokens=*/false)) {
    while (turn < spans.size() && spans[turn].second <= token.begin) ++turn;
    const bool is_assistants = turn < spans.size() && token.end > spans[turn].first;
    append(sample, token.id, is_assistants ? every_turn || trained[turn] : train_on == TrainOn::All);
  }
  return sample;
}

void require_in_vocabulary(int64_t id, int64_t vocabulary_size, std::string_view kind) {
  require(id >= 0 && id < vocabulary_size, "the ", kind, " ", id, " is outside the model's vocabulary, 0 to ",
          vocabulary_size - 1, id < 0 ? "; only labels can be negative, and only -100" : "");
}

}  // namespace shoal::data
