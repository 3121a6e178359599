#include "shoal/io/data/readers/csv_columns.h"

#include <algorithm>

#include "shoal/core/strings.h"
#include "shoal/io/data/messages.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::data {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

// "System Prompt" becomes "system_prompt".
std::string standard_heading(std::string_view heading) {
  std::string name = to_lower(text::jinja::trim(heading));
  std::ranges::replace_if(name, [](char letter) { return letter == ' ' || letter == '\n'; }, '_');
  return name;
}

}  // namespace

CsvColumn::CsvColumn(std::string_view heading, const ReadOptions& options)
    : name_(standard_heading(heading)) {
  const auto matches = [standard = name_](const std::string& given) {
    return standard_heading(given) == standard;
  };
  std::string field = name_;
  // A flag's own spelling becomes the name, since the flag is applied to the rows later.
  for (const auto& [mapped, column] : options.columns) {
    if (!matches(column)) continue;
    name_ = column;
    field = mapped;
    is_known_ = true;
  }
  is_known_ |= is_one_of(field, {"text", "prompt", "completion", "messages", "conversations", "instruction",
                                 "output", "input_ids", "chosen", "rejected"});
  if (name_.empty() || std::ranges::any_of(options.ignored_fields, matches)) {
    kind_ = Kind::Skipped;
  } else if (is_one_of(field, {"prompt", "completion"})) {
    kind_ = Kind::TextOrMessages;
  } else if (is_one_of(field, {"messages", "conversations", "tools", "functions", "chat_template_kwargs",
                               "input_ids", "attention_mask", "completion_mask", "assistant_masks",
                               "assistant_mask", "response_mask", "loss_mask"})) {
    kind_ = Kind::List;
  } else if (is_one_of(field, {"history", "labels", "label", "kto_tag", "kto_label", "desirable", "weight",
                               "loss_weight", "sample_weight", "loss_scale", "documents", "tool_calls",
                               "images", "videos", "audios"}) ||
             (options.is_setting && options.is_setting(field))) {
    kind_ = Kind::Setting;
  }
}

Json CsvColumn::value_of(const std::string& cell) const {
  if (cell.empty()) return nullptr;
  if (kind_ == Kind::TextOrMessages && looks_like_messages(cell)) {
    reject(excerpt(name_),
           " looks like a list of messages, but would be read as text; put the conversation in a ",
           "\"messages\" column, or save the data as JSON Lines or Parquet");
  }
  if (kind_ == Kind::Text || kind_ == Kind::TextOrMessages) return cell;
  const std::string_view value = trimmed(cell);
  if (value.empty()) return nullptr;
  if (kind_ == Kind::Setting && !value.starts_with('[')) {
    // Spreadsheets write TRUE, and pandas writes True.
    const Json scalar = Json::parse(to_lower(value.substr(0, 64)), nullptr, /*allow_exceptions=*/false);
    if (scalar.is_number() || scalar.is_boolean()) return scalar;
  }
  const bool is_structured = value.starts_with('[') || value.starts_with('{');
  if (kind_ == Kind::Setting && !is_structured) return cell;
  try {
    return parse_loose_json(value, excerpt(name_));
  } catch (const InputError&) {
    // A field that is not read, such as the class labels beside a text, may hold anything.
    if (kind_ == Kind::Setting && name_ != "history") return cell;
    require_within({}, value, excerpt(name_));
    reject(excerpt(name_), " must be written as JSON, not as ", excerpt(cell),
           is_structured
               ? ". pandas and datasets write a list as Python prints it, which is not JSON; save the "
                 "data as Parquet or JSON Lines, or apply json.dumps to that column first"
               : "; if the column means something else, skip it with --ignore-fields");
  }
}

}  // namespace shoal::data
