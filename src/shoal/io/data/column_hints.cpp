#include "shoal/io/data/column_hints.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <span>
#include <vector>

#include "shoal/core/shell.h"
#include "shoal/core/strings.h"
#include "shoal/io/data/fields.h"

namespace shoal::data {
namespace {

// Names that data sets commonly use, likeliest first, in lower case and without separators.
constexpr auto kPromptNames = std::to_array<std::string_view>(
    {"instruction", "prompt", "question", "query", "problem", "input", "inputs", "inputtext", "user", "human",
     "request", "task", "q", "article", "document", "dialogue", "src", "context"});
constexpr auto kReplyNames = std::to_array<std::string_view>(
    {"completion", "output", "response", "solution", "answer", "reply", "assistant", "outputs", "outputtext",
     "target", "targets", "targettext", "gpt", "bot", "a", "summary", "highlights", "tgt"});
constexpr auto kDocumentNames = std::to_array<std::string_view>(
    {"text", "content", "body", "document", "article", "story", "passage", "rawcontent", "sentence", "code"});
constexpr auto kContextNames = std::to_array<std::string_view>({"input", "context"});
constexpr auto kSystemNames = std::to_array<std::string_view>({"system", "systemprompt", "systemmessage"});
constexpr auto kTokenNames = std::to_array<std::string_view>({"inputids", "tokenids", "tokens", "ids"});
constexpr auto kChosenNames = std::to_array<std::string_view>(
    {"chosen", "chosenresponse", "responsechosen", "chosenanswer", "preferred", "preferredoutput",
     "preferredresponse", "accepted", "better", "good", "winner", "positive", "responsej"});
constexpr auto kRejectedNames = std::to_array<std::string_view>(
    {"rejected", "rejectedresponse", "responserejected", "rejectedanswer", "nonpreferredoutput",
     "dispreferred", "worse", "bad", "loser", "negative", "responsek"});
constexpr auto kLabelNames = std::to_array<std::string_view>(
    {"label", "ktotag", "ktolabel", "desirable", "thumbsup", "liked", "good", "correct", "verdict"});

constexpr size_t kLongestSuggestedName = 200;

struct HintColumn {
  std::string name;
  std::string plain_name;  // As in the lists above.
  const Json* value;
};

using HintColumns = std::vector<const HintColumn*>;

// Our field and the file's column.
using ColumnMapping = std::vector<std::pair<std::string_view, const HintColumn*>>;

bool holds_messages(const Json& value) {
  return value.is_array() && !value.empty() && value.front().is_object() &&
         (value.front().contains("role") || value.front().contains("from"));
}

bool is_text_or_messages(const Json& value) {
  return value.is_string() || holds_messages(value) || value.contains("role") || value.contains("from");
}

bool holds_token_ids(const Json& value) {
  return value.is_array() && !value.empty() && value.front().is_number_integer();
}

// Tells sentences from identifiers and labels. Some scripts have no spaces.
bool holds_prose(const Json& value) {
  return value.is_string() &&
         std::ranges::any_of(value.get_ref<const std::string&>(),
                             [](unsigned char letter) { return letter == ' ' || letter >= 128; });
}

bool ends_with_question(const Json& messages) {
  const Json& last = messages.back();
  const Json* role = find_field(last, last.contains("role") ? "role" : "from");
  return role != nullptr && (*role == "user" || *role == "human");
}

HintColumns columns_where(HintColumns columns, bool (*accepts)(const Json&)) {
  std::erase_if(columns, [&](const HintColumn* column) { return !accepts(*column->value); });
  return columns;
}

// Removes the column with the likeliest of the names from `columns`, and returns it or null.
const HintColumn* take_named(HintColumns& columns, std::span<const std::string_view> names) {
  for (const std::string_view name : names) {
    const auto found = std::ranges::find(columns, name, &HintColumn::plain_name);
    if (found == columns.end()) continue;
    const HintColumn* column = *found;
    columns.erase(found);
    return column;
  }
  return nullptr;
}

const HintColumn* longest_of(const HintColumns& strings) {
  const auto length = [](const HintColumn* column) {
    return column->value->get_ref<const std::string&>().size();
  };
  return strings.empty() ? nullptr : std::ranges::max(strings, {}, length);
}

// Returns the mappings that may fit, likeliest first.
std::vector<ColumnMapping> guess_mappings(const HintColumns& columns) {
  HintColumns strings = columns_where(columns, [](const Json& value) { return value.is_string(); });
  // A column that only some rows fill may be null in this one.
  HintColumns optional =
      columns_where(columns, [](const Json& value) { return value.is_string() || is_absent(value); });
  const HintColumn* system = take_named(optional, kSystemNames);
  std::erase(strings, system);
  HintColumns unpaired = strings;
  const HintColumn* reply = take_named(unpaired, kReplyNames);

  if (const HintColumns chats = columns_where(columns, holds_messages); !chats.empty()) {
    const HintColumn* chat = chats.front();
    if (chats.size() > 1) reply = chats[1];
    if (reply != nullptr && ends_with_question(*chat->value)) {
      return {{{"prompt", chat}, {"completion", reply}, {"system", system}}};
    }
    return {
        {{chat->value->front().contains("from") ? "conversations" : "messages", chat}, {"system", system}}};
  }
  HintColumns numbers = columns_where(columns, holds_token_ids);
  if (const HintColumn* ids = take_named(numbers, kTokenNames)) {
    return {{{"input_ids", ids}, {"labels", take_named(numbers, std::array<std::string_view, 1>{"labels"})}}};
  }

  const HintColumn* prompt = take_named(unpaired, kPromptNames);
  if (prompt != nullptr && reply == nullptr && columns_where(unpaired, holds_prose).empty()) {
    // Otherwise the advice for a table of sums would be to train on its questions alone.
    HintColumns results = columns_where(columns, [](const Json& value) { return value.is_number(); });
    reply = take_named(results, kReplyNames);
  }
  HintColumns rest = strings;
  const HintColumn* document = take_named(rest, kDocumentNames);
  const HintColumns prose = columns_where(unpaired, holds_prose);
  if (reply != nullptr && prompt == nullptr) {
    prompt = document != nullptr ? document : longest_of(prose);
  } else if (reply == nullptr && prompt != nullptr && prompt != document) {
    reply = longest_of(prose);
  } else if (reply == nullptr && document == nullptr && prose.size() == 2) {
    prompt = prose[0];
    reply = prose[1];
  }
  if (prompt == nullptr || reply == nullptr) {
    if (document == nullptr) document = longest_of(strings);
    if (document == nullptr) return {};
    return {{{"text", document}}};
  }

  std::erase(optional, prompt);
  const HintColumn* context = take_named(optional, kContextNames);
  const ColumnMapping alpaca = {
      {"instruction", prompt}, {"input", context}, {"output", reply}, {"system", system}};
  if (context != nullptr || prompt->plain_name == "instruction") return {alpaca};
  return {{{"prompt", prompt}, {"completion", reply}, {"system", system}}, alpaca};
}

std::string columns_flag(const ColumnMapping& mapping) {
  std::vector<std::string> pairs;
  for (const auto& [field, column] : mapping) {
    if (column != nullptr && column->name != field) pairs.push_back(concat(field, "=", column->name));
  }
  // The row has the right names, so the flag that was given has hidden them.
  if (pairs.empty()) pairs.push_back(concat(mapping.front().first, "=", mapping.front().first));
  return "\n  --columns " + shell_word(join(pairs, ","));
}

// Returns the mappings that may fit another objective than SFT, likeliest first.
std::vector<ColumnMapping> guess_prompted_mappings(HintColumns columns, ObjectiveKind objective) {
  HintColumns texts = columns_where(columns, is_text_or_messages);
  ColumnMapping mapping = {{"prompt", take_named(texts, kPromptNames)}};
  if (objective == ObjectiveKind::Dpo) {
    mapping.emplace_back("chosen", take_named(texts, kChosenNames));
    mapping.emplace_back("rejected", take_named(texts, kRejectedNames));
  } else if (objective == ObjectiveKind::Kto) {
    mapping.emplace_back("completion", take_named(texts, kReplyNames));
    mapping.emplace_back("label", take_named(columns, kLabelNames));
  }
  if (std::ranges::any_of(mapping, [](const auto& each) { return each.second == nullptr; })) return {};
  if (!mapping.front().second->value->is_string()) return {mapping};
  ColumnMapping alpaca = mapping;
  alpaca.front().first = "instruction";
  if (objective == ObjectiveKind::Kto) alpaca[1].first = "output";
  if (mapping.front().second->plain_name == "instruction") return {alpaca};
  return {mapping, alpaca};
}

std::vector<HintColumn> hint_columns(const Json& row) {
  std::vector<HintColumn> all;
  for (const auto& [name, value] : row.items()) {
    std::string plain_name = to_lower(name);
    std::erase_if(plain_name, [](unsigned char letter) { return letter < 128 && std::isalnum(letter) == 0; });
    all.push_back({name, plain_name, &value});
  }
  return all;
}

HintColumns pointers_to(const std::vector<HintColumn>& all) {
  HintColumns columns;
  columns.reserve(all.size());
  for (const HintColumn& column : all) columns.push_back(&column);
  return columns;
}

std::string advise(const std::vector<ColumnMapping>& mappings) {
  for (const auto& [field, column] : mappings.front()) {
    // A comma separates the flag's pairs, and no argument can hold a zero byte.
    if (column == nullptr || (column->name.size() <= kLongestSuggestedName &&
                              column->name.find_first_of(std::string_view(",\0", 2)) == std::string::npos)) {
      continue;
    }
    return concat("Rename ", excerpt(column->name), " to \"", field,
                  "\" in the file, since --columns cannot name it");
  }
  std::string advice;
  for (const auto& [field, column] : mappings.front()) {
    if (column != nullptr && field != "label" && column->value->is_number())
      advice = concat("Save ", excerpt(column->name), " as text, since it is a number. ");
  }
  advice += "This would probably work:" + columns_flag(mappings.front());
  if (mappings.size() > 1)
    advice += "\nor, to put each pair into the model's chat template:" + columns_flag(mappings[1]);
  return advice;
}

}  // namespace

std::string suggest_columns(const Json& row) {
  const std::vector<HintColumn> all = hint_columns(row);
  const std::vector<ColumnMapping> mappings = guess_mappings(pointers_to(all));
  if (mappings.empty()) return "None of its values is text, a list of messages or a list of token ids";
  return advise(mappings);
}

std::optional<std::string> suggest_prompted_columns(const Json& row, ObjectiveKind objective) {
  const std::vector<HintColumn> all = hint_columns(row);
  const std::vector<ColumnMapping> mappings = guess_prompted_mappings(pointers_to(all), objective);
  return mappings.empty() ? std::nullopt : std::optional(advise(mappings));
}

std::optional<std::string> find_unseen_prompt(const Json& row, const Json& shown) {
  const std::vector<HintColumn> all = hint_columns(row);
  HintColumns texts = columns_where(pointers_to(all), is_text_or_messages);
  while (const HintColumn* column = take_named(texts, kPromptNames)) {
    if (!occurs_in(*column->value, shown)) return column->name;
  }
  return std::nullopt;
}

}  // namespace shoal::data
