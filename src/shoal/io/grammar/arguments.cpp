#include "shoal/io/grammar/arguments.h"

#include <algorithm>
#include <set>

#include "shoal/core/strings.h"
#include "shoal/io/text/chat/tool_schemas.h"

namespace shoal::grammar {
namespace {

using text::ArgumentSyntax;
using text::member;

// Each key and each listed string counts as its length and kBytesOfValue.
constexpr int64_t kMostArgumentBytes = 256 << 10, kBytesOfValue = 32;

// A schema may be recursive, so values below this are JSON even in ArgumentSyntax::Literal.
constexpr int kMostLiteralDepth = 4;

Format marker(std::string_view text) { return markup(std::string(text)); }

bool has_properties(const Json& schema) {
  const Json& properties = member(schema, "properties");
  return properties.is_object() && !properties.empty();
}

// Returns a keyword that could fail although only listed properties are written, the required ones always.
std::optional<std::string> find_unkept_keyword(const Json& object) {
  const Json &properties = member(object, "properties"), &required = member(object, "required");
  if (!properties.is_null() && !properties.is_object()) return "properties";
  const auto is_listed = [&](const Json& key) {
    return key.is_string() && properties.contains(key.get<std::string>());
  };
  if (!std::all_of(required.begin(), required.end(), is_listed)) return "required";
  if (!has_properties(object) && member(object, "additionalProperties").is_object())
    return "additionalProperties";
  return text::find_other_keyword(object, {"type", "properties", "required", "additionalProperties"});
}

// Whether the schema, or one of its alternatives, plainly allows every value of that type.
bool takes_all_of(const Json& schema, const char* type) {
  const Json &types = member(schema, "type"), &alternatives = member(schema, "anyOf");
  if (!text::find_other_keyword(schema, {"type"}))
    return std::find(types.begin(), types.end(), type) != types.end();
  return !text::find_other_keyword(schema, {"anyOf"}) &&
         std::any_of(alternatives.begin(), alternatives.end(),
                     [&](const Json& other) { return takes_all_of(other, type); });
}

// Gemma's templates sort the keys, so that is the order which its models expect.
std::vector<std::string> keys_of(const Json& object, const text::ToolCallFormat& format) {
  std::vector<std::string> keys;
  for (const auto& property : member(object, "properties").items()) keys.push_back(property.key());
  if (format.arguments == ArgumentSyntax::Literal) std::ranges::sort(keys, {}, to_lower);
  return keys;
}

Format bracketed(text::Markers brackets, Format inside) {
  return sequence(
      {marker(brackets.begin), whitespace(), std::move(inside), whitespace(), marker(brackets.end)});
}

}  // namespace

Format separated(Format item, std::string_view separator) {
  if (separator.empty()) return repeat(sequence({std::move(item), whitespace()}), 1);
  Format more = repeat(sequence({marker(separator), whitespace(), item}), 0);
  return sequence({std::move(item), std::move(more)});
}

Format ArgumentFormats::of(const Json& function, std::string name) {
  name_ = std::move(name);
  is_strict_ = member(function, "strict") == true;
  Json schema = member(function, "parameters");
  if (schema.is_null()) schema = {{"additionalProperties", false}};
  require(schema.is_object(), name_, ": \"parameters\" must be a JSON schema");
  const Json::json_pointer root = text::follow_references(schema, Json::json_pointer());
  require(*schema[root].emplace("type", "object").first == "object", name_,
          R"(: its "type" must be "object")");
  schema_ = std::make_shared<const Json>(std::move(schema));
  if (format_.arguments == ArgumentSyntax::Json) return json_schema(schema_, name_, "");

  const Json& object = schema_->at(root);
  if (const std::optional<std::string> keyword = find_unkept_keyword(object)) {
    reject(name_, ": ", excerpt(*keyword),
           " cannot be enforced at the top of the arguments, which this model "
           "does not write as JSON; list each in \"properties\", or put them in a nested object");
  }
  if (!has_properties(object) && member(object, "additionalProperties") != false) return any();
  return members(root, format_.brackets(), format_.assignment(), 1);
}

Format ArgumentFormats::any() const {
  if (format_.arguments == ArgumentSyntax::Json) return json_object();
  Format word = regex("[A-Za-z0-9_.$-]+", "");
  if (format_.arguments == ArgumentSyntax::Tags) return repeat(tag(std::move(word), any_string()), 0);
  Format value = json_schema(Json::object(), "");
  if (format_.arguments == ArgumentSyntax::Literal) value = one_of({std::move(value), quoted(any_string())});
  const Format pair = sequence({std::move(word), marker(format_.assignment()), std::move(value)});
  return bracketed(format_.brackets(), maybe(separated(pair, ",")));
}

void ArgumentFormats::spend(int64_t bytes) {
  poll_();
  bytes_ += kBytesOfValue + bytes;
  require(bytes_ <= kMostArgumentBytes, name_,
          ": the tools have too many parameters and choices; give fewer");
}

Format ArgumentFormats::any_string() const {
  return any_text({std::string(format_.value.end), std::string(format_.value_opener())});
}

// A tag has its markers around a value of any type.
Format ArgumentFormats::quoted(Format text) const {
  if (format_.arguments == ArgumentSyntax::Tags) return text;
  return sequence({marker(format_.value.begin), std::move(text), marker(format_.value.end)});
}

Format ArgumentFormats::tag(Format key, Format value) const {
  return sequence({marker(format_.key.begin), std::move(key), marker(format_.key.end),
                   format_.value.begin.empty() ? sequence({}) : whitespace(),
                   markup(concat(format_.value.begin, format_.padding)), std::move(value),
                   markup(concat(format_.padding, format_.value.end)), whitespace()});
}

Format ArgumentFormats::key(const std::string& name) const {
  const bool is_bare = !name.empty() && trimmed(name) == name;
  if (format_.arguments != ArgumentSyntax::Tags) {
    return literal(is_bare && name.find_first_of("<(){},:=\"'") == std::string::npos ? name
                                                                                     : Json(name).dump());
  }
  require(is_bare && name.find(format_.key.end.front()) == std::string::npos, name_,
          ": this model cannot write the key ", excerpt(name), " of \"properties\"; rename it");
  return literal(name);
}

// The keys come in a fixed order, unless all are optional and there are commas to place.
Format ArgumentFormats::members(const Json::json_pointer& object, text::Markers brackets,
                                std::string_view assignment, int depth) {
  const bool has_tags = format_.arguments == ArgumentSyntax::Tags;
  const Json &schema = schema_->at(object), &listed = member(schema, "required");
  const std::set<Json> required(listed.begin(), listed.end());
  const Format comma = sequence({marker(","), whitespace()});
  std::vector<Format> parts;
  bool follows_required = false;
  for (const std::string& name : keys_of(schema, format_)) {
    spend(std::ssize(name));
    Format written = value(object / "properties" / name, depth);
    Format part = has_tags ? tag(key(name), std::move(written))
                           : sequence({key(name), marker(assignment), std::move(written)});
    const bool is_required = required.contains(name);
    if (!has_tags && required.empty()) {
      parts.push_back(std::move(part));
      continue;
    }
    if (!has_tags && follows_required) part = sequence({comma, std::move(part)});
    if (!has_tags && !follows_required && !is_required) part = sequence({std::move(part), comma});
    parts.push_back(is_required ? std::move(part) : maybe(std::move(part)));
    follows_required |= is_required;
  }
  if (has_tags) return sequence(std::move(parts));
  if (required.empty() && !parts.empty())
    return bracketed(brackets, maybe(separated(one_of(std::move(parts)), ",")));
  return bracketed(brackets, sequence(std::move(parts)));
}

Format ArgumentFormats::value(const Json::json_pointer& pointer, int depth) {
  if (format_.arguments != ArgumentSyntax::Keywords) {
    if (const auto strings = text::find_plain_strings(*schema_, pointer, format_)) {
      std::vector<Format> alternatives;
      if (strings->allows_any) alternatives.push_back(quoted(any_string()));
      if (strings->allows_null) alternatives.push_back(choices({"null", "None"}, ""));
      for (const std::string_view choice : strings->choices) {
        spend(std::ssize(choice));
        alternatives.push_back(quoted(literal(std::string(choice))));
      }
      return one_of(std::move(alternatives));
    }
  }
  // Only a strict tool's strings are read back from JSON.
  if (format_.arguments == ArgumentSyntax::Tags && !is_strict_) {
    const std::set<std::string> types = text::types_of(*schema_, pointer.back());
    if (types.empty() || types.contains("string")) return any_string();
  }
  if (format_.arguments == ArgumentSyntax::Literal && depth < kMostLiteralDepth) {
    if (auto structure = literal_structure(text::follow_references(*schema_, pointer), depth + 1)) {
      return std::move(*structure);
    }
  }
  std::vector<Format> spellings = {json_schema(schema_, name_, pointer.to_string())};
  if (format_.arguments == ArgumentSyntax::Tags) {
    // Qwen's templates print these as Python does.
    if (takes_all_of(schema_->at(pointer), "boolean")) spellings.push_back(choices({"True", "False"}, ""));
    if (takes_all_of(schema_->at(pointer), "null")) spellings.push_back(literal("None"));
  }
  return one_of(std::move(spellings));
}

// Gemma keeps its own quotes and bare keys inside lists and objects. Returns nothing if the schema says more
// than their parts' types.
std::optional<Format> ArgumentFormats::literal_structure(const Json::json_pointer& pointer, int depth) {
  const Json &schema = schema_->at(pointer), &type = member(schema, "type");
  if (type == "object" && has_properties(schema) && !find_unkept_keyword(schema)) {
    return members(pointer, {"{", "}"}, ":", depth);
  }
  if (type == "array" && member(schema, "items").is_object() &&
      !text::find_other_keyword(schema, {"type", "items"})) {
    return bracketed({"[", "]"}, maybe(separated(value(pointer / "items", depth), ",")));
  }
  const Json& listed = member(schema, "anyOf");
  if (!listed.is_array() || listed.empty() || text::find_other_keyword(schema, {"anyOf"}))
    return std::nullopt;
  std::vector<Format> alternatives;
  for (size_t index = 0; index < listed.size(); ++index) {
    spend(0);
    alternatives.push_back(value(pointer / "anyOf" / index, depth));
  }
  return one_of(std::move(alternatives));
}

}  // namespace shoal::grammar
