#include "shoal/io/data/formats.h"

#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "shoal/core/error.h"
#include "shoal/core/strings.h"
#include "shoal/io/data/column_hints.h"
#include "shoal/io/data/fields.h"

namespace shoal::data {
namespace {

using Content = decltype(Example::content);

std::vector<std::string_view> mappable_fields(ObjectiveKind objective) {
  std::vector<std::string_view> fields = {"prompt", "messages",    "conversations", "tools",
                                          "system", "instruction", "input",         "history"};
  const auto add = [&](std::initializer_list<std::string_view> more) { fields.insert(fields.end(), more); };
  if (objective == ObjectiveKind::Sft) add({"completion", "output", "text", "input_ids", "labels"});
  if (objective == ObjectiveKind::Kto) add({"completion", "output", "label", "kto_tag"});
  if (objective == ObjectiveKind::Dpo || objective == ObjectiveKind::Kto) add({"chosen", "rejected"});
  return fields;
}

// One value for each of the `length` ids, or nothing if the row lacks the field.
std::optional<std::vector<int32_t>> per_token_field(const Json& row, std::string_view name, size_t length) {
  if (find_field(row, name) == nullptr) return std::nullopt;
  std::vector<int32_t> values = integers_field(row, name);
  require(values.size() == length, '"', name, "\" has ", values.size(), " values but \"input_ids\" has ",
          length, "; give one for each id");
  return values;
}

Content read_input_ids(const Json& row) {
  const std::vector<int32_t> ids = integers_field(row, "input_ids");
  const auto labels = per_token_field(row, "labels", ids.size());
  const auto attention = per_token_field(row, "attention_mask", ids.size());
  std::vector<std::optional<std::vector<int32_t>>> loss_masks;
  for (const char* name :
       {"completion_mask", "assistant_masks", "assistant_mask", "response_mask", "loss_mask"}) {
    if (auto mask = per_token_field(row, name, ids.size())) loss_masks.push_back(std::move(mask));
  }

  Sample sample;
  sample.ids.reserve(ids.size());
  sample.labels.reserve(ids.size());
  for (size_t at = 0; at < ids.size(); ++at) {
    const auto is_masked = [at](const auto& mask) { return mask && (*mask)[at] == 0; };
    if (is_masked(attention)) continue;  // Drop padding, since batches have no attention mask to hide it.
    const int32_t label = labels ? (*labels)[at] : ids[at];
    sample.ids.push_back(ids[at]);
    sample.labels.push_back(std::ranges::any_of(loss_masks, is_masked) ? kIgnoredLabel : label);
  }
  return sample;
}

Content read_messages(const Json& row) {
  Chat chat(row);
  chat.add_messages(row, "messages", true);
  return chat;
}

Content read_share_gpt(const Json& row) {
  Chat chat(row);
  chat.add_messages(row, "conversations", true);
  chat.wrap_bare_tools();
  return chat;
}

Content read_completion(const Json& row) {
  if (!row.at("prompt").is_structured() && !row.at("completion").is_structured() && !has_chat_fields(row)) {
    const std::string& prompt = string_field(row, "prompt");
    return PlainText{prompt + string_field(row, "completion"), prompt.size()};
  }
  Chat chat(row);
  if (!repeats_prompt(row, "prompt", "completion")) chat.add_field(row, "prompt", "user", false);
  chat.add_field(row, "completion", "assistant", true);
  return chat;
}

Content read_alpaca(const Json& row) {
  Chat chat(row);
  chat.add_instruction(row);
  chat.add_turn("assistant", string_field(row, "output"), true);
  return chat;
}

Content read_text(const Json& row) { return PlainText{string_field(row, "text")}; }

struct Format {
  std::string_view name;
  std::array<std::string_view, 2> fields;      // Its identifying fields, reply last. One may repeat.
  Content (*read)(const Json& row) = nullptr;  // For SFT. Otherwise the fields say how a row is read.
};

// Most specific first: published data often carries a ready-made `text` or `prompt` beside its real fields.
constexpr std::array kFormats = {
    Format{"input_ids", {"input_ids", "input_ids"}, read_input_ids},
    Format{"messages", {"messages", "messages"}, read_messages},
    Format{"ShareGPT", {"conversations", "conversations"}, read_share_gpt},
    Format{"prompt/completion", {"prompt", "completion"}, read_completion},
    Format{"Alpaca", {"instruction", "output"}, read_alpaca},
    Format{"text", {"text", "text"}, read_text},
};

constexpr std::array kPairFormats = {
    Format{"ShareGPT pairs", {"conversations", "rejected"}},
    Format{"prompt/chosen/rejected", {"prompt", "rejected"}},
    Format{"messages/chosen/rejected", {"messages", "rejected"}},
    Format{"Alpaca pairs", {"instruction", "rejected"}},
    Format{"chosen/rejected", {"chosen", "rejected"}},
};

// As in TRL, KTO also takes a pair, as two rows.
constexpr std::array kLabelledFormats = {
    kPairFormats[0],
    kPairFormats[1],
    kPairFormats[2],
    kPairFormats[3],
    kPairFormats[4],
    Format{"prompt/completion/label", {"prompt", "completion"}},
    Format{"labelled messages", {"messages", "messages"}},
    Format{"labelled ShareGPT", {"conversations", "conversations"}},
    Format{"labelled Alpaca", {"instruction", "output"}},
};

constexpr std::array kPromptFormats = {
    Format{"prompts", {"prompt", "prompt"}},
    Format{"messages", {"messages", "messages"}},
    Format{"ShareGPT", {"conversations", "conversations"}},
    Format{"Alpaca", {"instruction", "instruction"}},
};

std::span<const Format> formats_of(ObjectiveKind objective) {
  if (objective == ObjectiveKind::Dpo) return kPairFormats;
  if (objective == ObjectiveKind::Kto) return kLabelledFormats;
  if (objective == ObjectiveKind::Grpo) return kPromptFormats;
  return kFormats;
}

// For each objective, what a row that fits none of its formats lacks.
constexpr std::array<std::string_view, 4> kNeededFields = {
    R"(needs "text", "prompt" and "completion", "messages", "conversations", "instruction" and "output", )"
    R"(or "input_ids")",
    R"(--objective dpo needs "prompt", "chosen" and "rejected")",
    R"(--objective kto needs "prompt", "completion" and "label")",
    R"(--objective grpo needs "prompt")",
};

bool fits(const Json& row, const Format& format) {
  return std::ranges::all_of(format.fields,
                             [&](std::string_view field) { return find_field(row, field) != nullptr; });
}

// Says what to do about a row that fits none of the objective's formats.
std::string advice_for(const Json& row, ObjectiveKind objective) {
  if (objective == ObjectiveKind::Sft) return suggest_columns(row);
  const auto has_key = [&](std::string_view field) { return row.contains(field); };
  for (const Format& format : formats_of(objective)) {
    if (std::ranges::all_of(format.fields, has_key))
      return "Fill in what is empty or null, or remove the row";
  }
  if (auto columns = suggest_prompted_columns(row, objective)) return *columns;
  // SFT would refuse a row with a rejected reply, too.
  bool fits_sft = std::ranges::any_of(kFormats, [&](const Format& format) { return fits(row, format); });
  for (const auto& [name, value] : row.items()) fits_sft &= !is_preference_field(name);
  if (!fits_sft) {
    return "If the fields have other names, map them with --columns FIELD=NAME";
  }
  return objective == ObjectiveKind::Dpo && find_kto_label(row) != nullptr
             ? "A row with one reply and a label is for --objective kto"
             : "To train on the row as it is, drop --objective";
}

Json shown_in(const TextOrChat& content) {
  const auto* chat = std::get_if<Chat>(&content);
  return chat != nullptr ? chat->conversation().messages : Json(std::get<PlainText>(content).text);
}

// Rejects a row whose weight or further text would have no effect. `shown` is what the model sees.
void refuse_unseen_context(const Json& row, const Json& shown, bool has_own_prompt) {
  refuse_row_weight(row);
  refuse_unseen(row, kReasoningFields, shown);
  refuse_unseen(
      row,
      std::to_array<std::string_view>({"context", "documents", "history", "tool_calls", "function_call"}),
      shown);
  if (has_own_prompt) refuse_unseen(row, std::to_array<std::string_view>({"instruction", "input"}), shown);
}

Prompted read_prompted(const Json& row, const Format& format, ObjectiveKind objective) {
  const auto [source, reply] = format.fields;
  refuse_media(row);
  // Any other field may be there for the rewards.
  if (objective == ObjectiveKind::Grpo) return read_prompt(row, source);
  Prompted prompted = reply == "rejected" ? read_pair(row, source) : read_labelled(row, source, reply);
  Json shown = Json::array();
  for (const TextOrChat& sequence : prompted.sequences) shown.push_back(shown_in(sequence));
  refuse_unseen_context(row, shown, source == "prompt");
  return prompted;
}

// Rejects a row of SFT with other fields that change its meaning, such as a preference label or an
// image. `reply_column` is the column that --columns maps to the reply, which shows what the user wants to
// train.
void refuse_unread_fields(const Json& row, const Format& format, const Content& content,
                          std::optional<std::string_view> reply_column) {
  if (format.read == read_text && reply_column) return;
  const bool reply_is_picked =
      reply_column && (*reply_column == format.fields[1] || is_preference_field(*reply_column));
  if (!reply_is_picked) refuse_preference_pair(row);
  refuse_media(row);
  if (format.read == read_input_ids) return;

  const auto* chat = std::get_if<Chat>(&content);
  const Json plain = chat != nullptr ? Json() : Json(std::get<PlainText>(content).text);
  const Json& shown = chat != nullptr ? chat->conversation().messages : plain;
  if (format.read == read_text) return refuse_unseen(row, kSystemFields, shown);
  // If the reply is a column such as "label_text", then "label" is the number of that class.
  if (!reply_is_picked && !reply_column.value_or("").starts_with("label")) refuse_kto_label(row);
  refuse_unseen_context(row, shown, format.read == read_completion);
}

}  // namespace

RowFormats::RowFormats(const std::map<std::string, std::string>& columns,
                       std::vector<std::string> ignored_fields, ObjectiveKind objective)
    : columns_(columns.begin(), columns.end()),
      ignored_fields_(std::move(ignored_fields)),
      objective_(objective) {
  const std::vector<std::string_view> fields = mappable_fields(objective);
  for (const auto& [field, column] : columns_) {
    require(std::ranges::count(fields, field) > 0, "--columns ", field, "=", column, ": with --objective ",
            name_of(objective), " the name before = must be one of ", join(fields),
            ", and the name after it is the one in your file");
  }
}

Example RowFormats::read(Json row) const {
  parse_conversations(row);
  remove_ignored(row);
  std::string own_fields = objective_ == ObjectiveKind::Grpo ? fields_for_rewards(row) : "";
  const uint32_t columns = rename_columns(row);
  const auto was_mapped = [&](std::string_view field) { return column_of(field, columns).has_value(); };
  const std::span<const Format> formats = formats_of(objective_);
  // A format that --columns points at wins over one that the row merely fits.
  for (const bool only_mapped : {true, false}) {
    for (size_t index = 0; index < formats.size(); ++index) {
      const Format& format = formats[index];
      if (!fits(row, format) || (only_mapped && std::ranges::none_of(format.fields, was_mapped))) continue;
      Example example{.format = 1U << index, .columns = columns};
      if (objective_ == ObjectiveKind::Sft) {
        example.content = format.read(row);
        refuse_unread_fields(row, format, example.content, column_of(format.fields[1], columns));
      } else {
        example.content = read_prompted(row, format, objective_);
        std::get<Prompted>(example.content).fields = std::move(own_fields);
      }
      return example;
    }
  }
  if (columns == 0 && objective_ == ObjectiveKind::Sft) refuse_preference_pair(row);
  restore_columns(row, columns);
  const bool is_for_grpo = objective_ == ObjectiveKind::Sft && has_content(row, "prompt");
  reject("the row has ", field_names(row), ", but ", kNeededFields.at(static_cast<size_t>(objective_)), ". ",
         is_for_grpo ? "Prompts without replies are for --objective grpo. " : "",
         advice_for(row, objective_));
}

void RowFormats::require_all_used(uint32_t columns) const {
  for (const auto& [field, column] : columns_) {
    require(column_of(field, columns).has_value(), "--columns ", field, "=", column, ": no row has \"",
            column, '"');
  }
}

std::string RowFormats::names(uint32_t formats, ObjectiveKind objective) {
  const std::span<const Format> all = formats_of(objective);
  std::vector<std::string_view> names;
  for (size_t index = 0; index < all.size(); ++index) {
    if ((formats >> index & 1) != 0) names.push_back(all[index].name);
  }
  return join(names);
}

// A table often holds a conversation as a string of JSON, since its tool calls fit no one struct.
void RowFormats::parse_conversations(Json& row) const {
  for (const std::string_view field : {"messages", "conversations"}) {
    const auto value = row.find(column_of(field, /*columns=*/~0U).value_or(field));
    if (value == row.end() || !value->is_string()) continue;
    try {
      Json parsed = parse_loose_json(value->get_ref<const std::string&>(), "the conversation");
      if (parsed.is_array()) *value = std::move(parsed);
    } catch (const InputError&) {
      continue;  // The field may go unread. If it is read, the string is refused then.
    }
  }
}

void RowFormats::remove_ignored(Json& row) const {
  for (const std::string& name : ignored_fields_) {
    row.erase(name);
    for (Json& field : row) {
      if (!field.is_array()) continue;
      for (Json& message : field) {
        if (message.is_object()) message.erase(name);
      }
    }
  }
}

// Renames all columns at once, so that two names may swap.
uint32_t RowFormats::rename_columns(Json& row) const {
  uint32_t applied = 0;
  Json renamed = Json::object();
  for (size_t index = 0; index < columns_.size(); ++index) {
    const auto& [field, column] = columns_[index];
    if (!row.contains(column)) continue;
    renamed[field] = row[column];
    applied |= 1U << index;
  }
  for (const auto& mapping : columns_) row.erase(mapping.second);
  row.update(renamed);
  return applied;
}

void RowFormats::restore_columns(Json& row, uint32_t columns) const {
  Json restored = Json::object();
  for (const auto& [field, value] : row.items())
    restored[std::string(column_of(field, columns).value_or(field))] = value;
  row = std::move(restored);
}

std::optional<std::string_view> RowFormats::column_of(std::string_view field, uint32_t columns) const {
  const auto mapping = std::ranges::find_if(columns_, [&](const auto& each) { return each.first == field; });
  if (mapping == columns_.end() || (columns >> (mapping - columns_.begin()) & 1) == 0) return std::nullopt;
  return mapping->second;
}

}  // namespace shoal::data
