#include "shoal/io/text/chat/tool_calls.h"

#include <algorithm>
#include <set>

#include "shoal/core/strings.h"

namespace shoal::text {
namespace {

const Json kAbsent;

// Returns null if the value is not an object, or lacks the key.
const Json& member(const Json& object, std::string_view key) {
  const auto found = object.find(key);
  return found == object.end() ? kAbsent : *found;
}

std::string schema_type_of(const Json& value) {
  return value.is_number() || verbatim_number(value) ? "number" : value.type_name();
}

// Returns the JSON types that one of a tool's parameters may have, or none if its schema does not say.
std::set<std::string> types_of(const Json& parameters, std::string_view name) {
  constexpr size_t kMostSchemas = 256;  // References may form a cycle.
  std::set<std::string> types;
  std::vector<const Json*> schemas = {&member(member(parameters, "properties"), name)};
  for (size_t next = 0; next < std::min(schemas.size(), kMostSchemas); ++next) {
    const Json& schema = *schemas[next];
    for (const Json& type : member(schema, "type")) {  // A loop over a lone value yields that value.
      if (!type.is_string()) continue;
      const std::string spelling = type;  // Many data sets write Python's "str".
      types.insert(spelling == "integer" ? "number" : spelling.starts_with("str") ? "string" : spelling);
    }
    for (const Json& value : member(schema, "enum")) types.insert(schema_type_of(value));
    if (schema.contains("const")) types.insert(schema_type_of(schema["const"]));
    if (member(schema, "nullable") == true) types.insert("null");
    for (const char* list : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& other : member(schema, list)) {
        if (schemas.size() < kMostSchemas) schemas.push_back(&other);
      }
    }
    if (const Json& reference = member(schema, "$ref"); reference.is_string()) {
      const std::string_view path = reference.get_ref<const std::string&>();
      for (const char* section : {"$defs", "definitions"}) {
        schemas.push_back(&member(member(parameters, section), path.substr(path.rfind('/') + 1)));
      }
    }
  }
  return types;
}

const Json& parameters_of(const Json& tools, const std::string& name) {
  for (const Json& tool : tools) {
    const Json& function = member(tool, "function");
    if (member(function, "name") == name) return member(function, "parameters");
  }
  return kAbsent;
}

// Templates print a boolean or a null as JSON does or as Python does, and models follow them.
std::optional<Json> parse_bare_value(std::string_view text) {
  text = trimmed(text);
  if (text == "True" || text == "False") return Json(text == "True");
  if (text == "None") return Json();
  try {
    return parse_json(text, "a value");
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// A recursive-descent parser. Malformed text is an InputError.
class CallReader {
 public:
  CallReader(const ToolCallFormat& format, std::string_view text, const Json& tools, ValueEnd value_end)
      : format_(format), tools_(tools), value_end_(value_end), rest_(text) {}

  std::vector<ToolCall> read_block(std::string_view name) {
    // After an open-ended call, any word would pass for the name of another.
    const bool has_many = name.empty() && !format_.is_open_ended();
    std::vector<ToolCall> calls;
    expect(format_.list.begin);
    do {
      calls.push_back(format_.name_key.empty() ? read_named_call(name) : read_object_call());
    } while (has_many && accept(format_.separator) && !is_at(format_.list.end));
    expect(format_.list.end);
    require(is_at(""), "text follows the calls");
    return calls;
  }

  bool ends_in_value() const { return ends_in_value_; }

 private:
  static std::string_view after_space(std::string_view text) {
    return text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  }

  // An empty marker stands for the end of the text.
  static bool opens_with(std::string_view text, std::string_view marker) {
    return marker.empty() ? after_space(text).empty() : after_space(text).starts_with(marker);
  }

  bool is_at(std::string_view marker) const { return opens_with(rest_, marker); }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // An empty marker is always there.
  bool accept(std::string_view marker) {
    if (marker.empty()) return true;
    if (!is_at(marker)) return false;
    rest_ = after_space(rest_).substr(marker.size());
    return true;
  }

  void expect(std::string_view marker) { require(accept(marker), marker, " is missing"); }

  void require_closed(bool is_closed) {
    ends_in_value_ = !is_closed;
    require(is_closed, "a value is not closed");
  }

  std::string read_name() {
    rest_ = after_space(rest_);
    const std::string_view name = take(leading_name(rest_).size());
    require(!name.empty(), "a name is missing");
    return std::string(name);
  }

  std::string read_key(std::string_view end) {
    const std::string_view key = trimmed(take(rest_.find(end)));
    require(!key.empty(), "a key is missing");
    expect(end);
    return std::string(key);
  }

  // Returns the position of the quote that closes the string which opens at `at`.
  size_t closing_quote(size_t at) {
    const char quote = rest_[at++];
    while (at < rest_.size() && rest_[at] != quote) at += rest_[at] == '\\' ? 2 : 1;
    require_closed(at < rest_.size());
    return at;
  }

  // Finds only where the object ends, and leaves the checking to parse_json.
  std::string_view take_json_object() {
    rest_ = after_space(rest_);
    require(rest_.starts_with('{'), "an object is missing");
    size_t at = 0;
    for (int depth = 0; at < rest_.size() && (at == 0 || depth > 0); ++at) {
      depth += static_cast<int>(rest_[at] == '{') - static_cast<int>(rest_[at] == '}');
      if (rest_[at] == '"') at = closing_quote(at);
    }
    return take(at);
  }

  ToolCall read_object_call() {
    const Json call = parse_json(take_json_object(), "a call");
    const Json& name = member(call, format_.name_key);
    const Json& arguments = member(call, call.contains("arguments") ? "arguments" : "parameters");
    const Json& id = member(call, "id");
    // Without markers, only the arguments distinguish a call from an answer that is JSON with a name.
    require(name.is_string() && (arguments.is_null() ? !format_.is_whole_reply : arguments.is_object()),
            "a call needs a name and arguments");
    return {name, arguments.is_null() ? "{}" : arguments.dump(), id.is_string() ? id.get<std::string>() : ""};
  }

  ToolCall read_named_call(std::string_view name) {
    expect(format_.call.begin);
    ToolCall call{.name = name.empty() ? read_name() : std::string(name)};
    if (!format_.before_id.empty() && accept(format_.before_id)) call.id = read_name();
    expect(format_.before_arguments);
    call.arguments = read_arguments(call.name);
    expect(format_.call.end);
    return call;
  }

  std::string read_arguments(const std::string& name) {
    if (format_.arguments == ArgumentSyntax::Tags) return read_tags(parameters_of(tools_, name)).dump();
    if (format_.arguments == ArgumentSyntax::Literal) return read_members({"{", "}"}, ":", 1).dump();
    if (format_.arguments == ArgumentSyntax::Keywords) return read_members({"(", ")"}, "=", 1).dump();
    // The model's own spacing is kept, because some templates print the string that a client sends back.
    const std::string_view text = take_json_object();
    parse_json(text, "the arguments");
    return std::string(text);
  }

  Json read_tags(const Json& parameters) {
    Json arguments = Json::object();
    while (accept(format_.key.begin)) {
      const std::string key = read_key(format_.key.end);
      expect(format_.value.begin);
      arguments[key] = typed_value(take_tagged_value(), types_of(parameters, key));
    }
    return arguments;
  }

  // Text that could be a string or something else is a string, unless the schema allows the other type or
  // has no place for a string.
  Json typed_value(std::string_view text, const std::set<std::string>& types) const {
    std::optional<Json> value = parse_bare_value(text);
    if (!value && (types.contains("array") || types.contains("object"))) value = parse_python_value(text);
    const bool is_other =
        value && !value->is_string() && (!types.contains("string") || types.contains(schema_type_of(*value)));
    return is_other ? std::move(*value) : Json(text);
  }

  std::optional<Json> parse_python_value(std::string_view text) const {
    CallReader reader(format_, text, tools_, value_end_);
    try {
      Json value = reader.read_literal(1);
      return reader.is_at("") ? std::optional(std::move(value)) : std::nullopt;
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  // An end marker counts only before another key or the call's end.
  size_t find_end_marker() const {
    const std::string_view opener = format_.value.begin.empty() ? format_.key.begin : format_.value.begin;
    const std::string_view closer = format_.value.end;
    size_t opening = value_end_ == ValueEnd::Paired ? rest_.find(opener) : std::string_view::npos;
    size_t end = rest_.find(closer);
    for (size_t depth = 0; end != std::string_view::npos; end = rest_.find(closer, end + 1)) {
      for (; opening < end; opening = rest_.find(opener, opening + 1)) ++depth;
      const std::string_view after = rest_.substr(end + closer.size());
      if (depth > 0) {
        --depth;
      } else if (opens_with(after, format_.key.begin) || opens_with(after, format_.call.end)) {
        break;
      }
    }
    return end;
  }

  std::string_view take_tagged_value() {
    const std::string_view padding = format_.padding;
    size_t end = find_end_marker();
    if (value_end_ == ValueEnd::Nearest && !padding.empty()) {
      // Qwen's models sometimes go on to the next key, or to the call's end, without ending the value.
      size_t next = rest_.find(concat(padding, format_.key.begin));
      if (next == std::string_view::npos) next = rest_.rfind(concat(padding, format_.call.end));
      if (next < end) end = next + padding.size();
    }
    require_closed(end != std::string_view::npos);
    std::string_view value = take(end);
    accept(format_.value.end);
    if (value.starts_with(padding)) value.remove_prefix(padding.size());
    if (value.ends_with(padding)) value.remove_suffix(padding.size());
    return value;
  }

  Json read_members(Markers brackets, std::string_view assignment, int depth) {
    Json object = Json::object();
    expect(brackets.begin);
    while (!accept(brackets.end)) {
      std::optional<std::string> key = read_string();
      if (key) expect(assignment);
      if (!key) key = read_key(assignment);
      object[*key] = read_literal(depth);
      if (!is_at(brackets.end)) expect(",");
    }
    return object;
  }

  Json read_literal(int depth) {
    require(depth < kMaxJsonDepth, "a value is nested too deeply");
    if (std::optional<std::string> string = read_string()) return std::move(*string);
    if (is_at("{")) return read_members({"{", "}"}, ":", depth + 1);
    if (accept("[")) {
      Json list = Json::array();
      while (!accept("]")) {
        list.push_back(read_literal(depth + 1));
        if (!is_at("]")) expect(",");
      }
      return list;
    }
    const std::string_view text = trimmed(take(rest_.find_first_of(",)]}")));
    if (std::optional<Json> value = parse_bare_value(text)) return std::move(*value);
    // Gemma sometimes leaves out both of a string's quotes.
    require(format_.arguments == ArgumentSyntax::Literal && !text.empty() &&
                text.find(format_.value.end) == std::string_view::npos,
            "a value is malformed");
    return Json(text);
  }

  // Reads a string in the format's own quotes, or in Python's. Returns nothing if no string starts here.
  std::optional<std::string> read_string() {
    if (!format_.value.begin.empty() && accept(format_.value.begin)) {
      const size_t end = rest_.find(format_.value.end);
      require_closed(end != std::string_view::npos);
      const std::string_view string = take(end);
      take(format_.value.end.size());
      return std::string(string);
    }
    if (!is_at("\"") && !is_at("'")) return std::nullopt;
    rest_ = after_space(rest_);
    const std::string_view quoted = take(closing_quote(0) + 1);
    std::string json = "\"";
    for (size_t at = 1; at + 1 < quoted.size(); ++at) {
      const bool is_escaped = quoted[at] == '\\';
      const char byte = quoted[is_escaped ? ++at : at];
      if (byte == '"' || byte == '\n' || (is_escaped && byte != '\'')) json += '\\';
      json += byte == '\n' ? 'n' : byte;
    }
    const Json string = parse_json(json + '"', "a string");
    require(string.is_string(), "a string is malformed");
    return string.get<std::string>();
  }

  const ToolCallFormat& format_;
  const Json& tools_;
  ValueEnd value_end_;
  std::string_view rest_;
  bool ends_in_value_ = false;
};

}  // namespace

ToolCallBlock read_tool_calls(const ToolCallFormat& format, std::string_view text, const Json& tools,
                              std::string_view name, ValueEnd value_end) {
  CallReader reader(format, text, tools, value_end);
  try {
    return {.calls = reader.read_block(name)};
  } catch (const InputError&) {
    return {.ends_in_value = reader.ends_in_value()};
  }
}

std::vector<std::string_view> tool_names(const Json& tools) {
  std::vector<std::string_view> names;
  for (const Json& tool : tools) {
    const Json& name = member(member(tool, "function"), "name");
    if (name.is_string()) names.emplace_back(name.get_ref<const std::string&>());
  }
  return names;
}

std::string_view leading_name(std::string_view text) {
  return text.substr(0, text.find_first_of(" \t\r\n<>[]{}()\"`"));
}

}  // namespace shoal::text
