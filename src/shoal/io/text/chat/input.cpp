#include "shoal/io/text/chat/input.h"

#include "shoal/io/text/jinja/numbers.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::chat {
namespace {

using jinja::Entries;
using jinja::Items;
using jinja::Value;

enum class Strings { Borrow, Copy };

Value convert(const std::string& text, Strings strings) {
  return strings == Strings::Borrow ? Value::borrow(text) : Value(text);
}

Value number_spelled(const std::string& text) {
  const std::optional<Value> integer = jinja::parse_integer(text, 10);
  return integer ? *integer : *jinja::parse_real(text);
}

Value convert(const Json& json, Strings strings) {
  if (json.is_string()) return convert(json.get_ref<const std::string&>(), strings);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) return number_spelled(json.dump());
  if (json.is_number()) return json.get<int64_t>();
  if (const std::optional<std::string> number = verbatim_number(json)) return number_spelled(*number);
  if (json.is_array()) {
    Items items;
    items.reserve(json.size());
    for (const Json& item : json) items.push_back(convert(item, strings));
    return items;
  }
  require(!json.is_discarded(),
          R"(a string has half of a surrogate pair, such as \ud83d alone, which is not text; remove it)");
  if (!json.is_object()) return Value::None{};
  Entries entries;
  entries.reserve(json.size());
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    entries.emplace_back(convert(key, strings), convert(item, strings));
  }
  return entries;
}

Value with_arguments_converted(const Value& call, size_t message_index, bool to_text) {
  const Value function = function_of(call);
  Value arguments = field_of(function, "arguments");
  if (const std::string* text = arguments.string()) {
    // Some APIs write no arguments as an empty string.
    const bool is_blank = jinja::trim(*text).empty();
    const Json json = is_blank ? Json::object()
                               : parse_json(*text, concat("\"arguments\" in messages[", message_index, "]"));
    if (to_text && !is_blank) return call;
    arguments = convert(json, Strings::Copy);
  } else if (!to_text || arguments.is<Value::Undefined>()) {
    return call;
  }
  jinja::Budget budget;
  const Value converted =
      with_field(function, "arguments", to_text ? to_json(arguments, {}, budget) : arguments);
  return function.mapping() == call.mapping() ? converted : with_field(call, "function", converted);
}

Value with_reasoning_aliases(const Value& message) {
  for (const std::string_view name : {"reasoning_content", "thinking", "reasoning"}) {
    const Value reasoning = field_of(message, name);
    if (reasoning.is<Value::Undefined>()) continue;
    const bool has_thinking = !field_of(message, "thinking").is<Value::Undefined>();
    return with_field(has_thinking ? message : with_field(message, "thinking", reasoning),
                      "reasoning_content", reasoning);
  }
  return message;
}

Value prepare_message(const Json& json, size_t index, bool arguments_are_text) {
  require(json.is_object() && json.contains("role") && json["role"].is_string(), "messages[", index,
          "] must be an object with a string \"role\"");
  Entries entries;
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    if (!item.is_null()) entries.emplace_back(Value::borrow(key), value_of(item));
  }
  Value message = with_reasoning_aliases(std::move(entries));
  const Value calls = field_of(message, "tool_calls");
  if (calls.is<Value::Undefined>()) return message;
  require(calls.sequence() != nullptr, "\"tool_calls\" in messages[", index, "] must be a list");
  Items converted = calls.sequence()->items;
  for (Value& call : converted) call = with_arguments_converted(call, index, arguments_are_text);
  return with_field(message, "tool_calls", std::move(converted));
}

}  // namespace

Value value_of(const Json& json) { return convert(json, Strings::Borrow); }

Items prepare_messages(const Json& messages, bool arguments_are_text) {
  require(messages.is_array() && !messages.empty(), "\"messages\" must be a list of at least one message");
  Items prepared;
  for (const Json& message : messages) {
    prepared.push_back(prepare_message(message, prepared.size(), arguments_are_text));
  }
  return prepared;
}

Value field_of(const Value& object, std::string_view name) {
  const Value* found = object.mapping() ? find_entry(object.mapping()->entries, name) : nullptr;
  return found ? *found : Value();
}

const std::string& role_of(const Value& message) {
  return find_entry(message.mapping()->entries, "role")->as_string();
}

Value function_of(const Value& tool_call) {
  const Value function = field_of(tool_call, "function");
  return function.mapping() ? function : tool_call;
}

Value with_field(const Value& object, std::string_view name, Value value) {
  Entries entries = object.mapping()->entries;
  jinja::Budget budget;
  set_entry(entries, name, std::move(value), budget);
  return entries;
}

}  // namespace shoal::text::chat
