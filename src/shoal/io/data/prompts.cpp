#include "shoal/io/data/prompts.h"

#include "shoal/core/error.h"
#include "shoal/core/parallel.h"
#include "shoal/io/data/chat.h"
#include "shoal/io/data/fields.h"
#include "shoal/io/data/rows.h"

namespace shoal::data {

bool is_chat(const Json& row, bool as_chat) {
  if (find_field(row, "input_ids") != nullptr) return false;
  const Json* prompt = find_field(row, "prompt");
  return as_chat || find_field(row, "messages") != nullptr || (prompt != nullptr && prompt->is_array()) ||
         has_chat_fields(row);
}

std::vector<int32_t> encode_prompt(const Json& row, const Encoder& encoder, bool as_chat) {
  if (find_field(row, "input_ids") != nullptr) return integers_field(row, "input_ids");
  const char* field = find_field(row, "messages") != nullptr ? "messages" : "prompt";
  const Json* prompt = find_field(row, field);
  if (prompt == nullptr) {
    reject("the row has ", field_names(row), R"(, but needs "prompt", "messages" or "input_ids")");
  }
  refuse_media(row);

  if (!is_chat(row, as_chat)) return encoder.encode_prompt(string_field(row, field));
  Chat chat(row);
  if (field == std::string_view("prompt") && !prompt->is_array()) {
    chat.add_turn("user", string_field(row, field), /*train=*/false);
  } else {
    chat.add_messages(row, field, /*train=*/false);
  }
  require(!chat.conversation().messages.empty(), "the conversation has no messages");
  return encoder.encode_prompt(chat.conversation());
}

std::vector<std::vector<int32_t>> read_prompts(const fs::path& file, const PromptOptions& options) {
  const std::unique_ptr<RowSource> source = open_rows(file);
  const Encoder encoder(options.model_folder, options.chat_template);
  std::vector<std::vector<int32_t>> prompts;
  while (const std::unique_ptr<RowBatch> batch = source->next()) {
    const size_t first = prompts.size();
    prompts.resize(first + batch->size());
    parallel_for(batch->size(), [&](int64_t index) {
      prompts[first + index] =
          batch->with_row(index, [&](const Json& row) { return encode_prompt(row, encoder, options.chat); });
    });
  }
  return prompts;
}

}  // namespace shoal::data
