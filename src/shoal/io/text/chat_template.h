#pragma once

#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shoal/core/file.h"
#include "shoal/core/json.h"
#include "shoal/io/text/chat/formats.h"

namespace shoal::text {

struct Conversation {
  Json messages;  // A list of objects, each with a "role".
  Json tools;     // Null if there are none.
  Json extras;    // An object of further template variables, such as enable_thinking, or null.
  std::optional<std::time_t> time;  // For strftime_now(). By default, when the template was loaded.
  bool describes_tools =
      false;  // render() adds the tools, and a format of calls, if the template lacks them.
};

// A model's Jinja chat template, parsed once. It is cheap to copy, and any number of threads may render
// at once. A fault in the template or in a conversation is an InputError. See docs/chat-templates.md.
class ChatTemplate {
 public:
  struct Marked {
    std::string text;
    std::vector<std::pair<size_t, size_t>> assistant_spans;  // Byte ranges [begin, end), one for each turn.
    std::vector<std::pair<size_t, size_t>> tool_results;     // Those that stand inside a span, in order.
    size_t added_bytes = 0;  // Of an end-of-turn token that follows what the template has printed.
  };

  // From chat_template.jinja, tokenizer_config.json or chat_template.json. Empty if the model has none.
  static std::optional<ChatTemplate> of_model(const fs::path& model_folder);

  // The template in `file`, with the model's special tokens.
  static ChatTemplate from_file(const fs::path& file, const fs::path& model_folder);

  // The text already holds any BOS token, so encode it without adding special tokens.
  std::string render(const Conversation& conversation, bool add_generation_prompt) const;

  // render(conversation, false), and what the model would generate in each assistant turn: from after the
  // role header up to and including the end-of-turn token. A template with {% generation %} blocks gets
  // those as its spans, less any role header. Where the next role's token ends a turn, as in GLM's template,
  // that token is added after the last turn.
  Marked render_marked(const Conversation& conversation) const;

  // Those of the template that renders this conversation. What concerns tools is known only if it has some.
  const Conventions& conventions(const Conversation& conversation) const;

  // The Jinja text, for conversations without tools.
  const std::string& source() const;

 private:
  struct Loaded;
  explicit ChatTemplate(std::shared_ptr<const Loaded> loaded) : loaded_(std::move(loaded)) {}

  std::shared_ptr<const Loaded> loaded_;
};

}  // namespace shoal::text
