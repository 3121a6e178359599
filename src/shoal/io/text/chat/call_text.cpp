#include "shoal/io/text/chat/call_text.h"

#include <algorithm>

#include "shoal/core/strings.h"

namespace shoal::text {

std::string_view after_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
}

void append_escaped(std::string& out, std::string_view text) {
  for (const char byte : text) {
    if (byte == '"' || byte == '\\' || static_cast<unsigned char>(byte) < ' ') {
      const std::string quoted = Json(std::string(1, byte)).dump();
      out.append(quoted, 1, quoted.size() - 2);
    } else {
      out += byte;
    }
  }
}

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

void CallText::run_out() const {
  if (!has_stopped()) throw NeedsMoreText();
  reject("the call is not finished");
}

bool CallText::is_over() const {
  if (!after_space(rest_).empty()) return false;
  if (!has_stopped()) run_out();
  return true;
}

bool CallText::is_at(std::string_view marker) const {
  const std::string_view text = after_space(rest_);
  if (text.starts_with(marker)) return true;
  if (!has_stopped() && marker.starts_with(text)) run_out();
  return false;
}

bool CallText::accept(std::string_view marker) {
  if (!is_at(marker)) return false;
  if (!marker.empty()) rest_ = after_space(rest_).substr(marker.size());
  return true;
}

void CallText::expect(std::string_view marker) { require(accept(marker), marker, " is missing"); }

std::string_view CallText::take(size_t count) {
  const std::string_view taken = rest_.substr(0, count);
  rest_.remove_prefix(taken.size());
  return taken;
}

// Returns the text before `end`. If that is all the text, more could still lengthen it.
std::string_view CallText::peek_word(size_t end) const {
  if (end >= rest_.size() && !has_stopped()) run_out();
  return rest_.substr(0, end);
}

std::string CallText::read_name() {
  rest_ = after_space(rest_);
  const std::string_view name = peek_word(leading_name(rest_).size());
  require(!name.empty(), "a name is missing");
  return std::string(take(name.size()));
}

std::string_view CallText::read_key(std::string_view end) {
  // Without this bound, a word that is no key would run on into the text after its block.
  const std::string bounds = concat(end.front(), format_.arguments == ArgumentSyntax::Tags ? "" : "<(){},");
  const std::string_view key = trimmed(take(peek_word(rest_.find_first_of(bounds)).size()));
  require(!key.empty(), "a key is missing");
  expect(end);
  return key;
}

std::string CallText::read_quoted() {
  require(is_at("\"") || is_at("'"), "a string is missing");
  std::string json;
  copy_quoted(json);
  const Json string = parse_json(json, "a string");
  require(string.is_string(), "a string is malformed");
  return string.get<std::string>();
}

// A string that is valid JSON is copied as it is. As in Python, a backslash that escapes nothing is text.
void CallText::copy_quoted(std::string& out) {
  rest_ = after_space(rest_);
  const std::string stops = {take(1).front(), '\\'};
  out += '"';
  while (true) {
    append_escaped(out, take(rest_.find_first_of(stops)));
    if (rest_.empty() || rest_ == "\\") run_out();
    if (rest_.front() != '\\') break;
    if (rest_[1] == '\'') {
      out += take(2).back();
    } else if (std::string_view("\"\\/bfnrtu").find(rest_[1]) != std::string_view::npos) {
      out += take(2);
    } else {
      append_escaped(out, take(1));
    }
  }
  take(1);
  out += '"';
}

// This finds only where the value ends, and leaves the checking to parse_json.
void CallText::copy_json(std::string& out) {
  constexpr std::string_view kWord = "+-.0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  rest_ = after_space(rest_);
  int depth = 0;
  do {
    if (rest_.empty()) run_out();
    const char byte = rest_.front();
    if (byte == '"') {
      copy_quoted(out);
    } else if (kWord.find(byte) != std::string_view::npos) {
      const std::string_view word = take(peek_word(rest_.find_first_not_of(kWord)).size());
      out += word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word;
    } else {
      const bool opens = byte == '{' || byte == '[';
      require(opens || (depth > 0 && std::string_view("}],: \t\r\n").find(byte) != std::string_view::npos),
              "a value is malformed");
      // Mistral's marker starts as a list does.
      require(byte != '[' || !format_.block.begin.starts_with(byte) || !is_at(format_.block.begin),
              "a value is not closed");
      depth += static_cast<int>(opens) - static_cast<int>(byte == '}' || byte == ']');
      out += take(1);
    }
  } while (depth > 0);
}

// Copies a string in the format's own quotes, or in Python's. Returns false if none starts here.
bool CallText::copy_string(std::string& out) {
  const Markers& quotes = format_.value;
  if (format_.arguments == ArgumentSyntax::Literal && accept(quotes.begin)) {
    const size_t end = rest_.find(quotes.end);
    const bool is_closed = end != std::string_view::npos;
    out += '"';
    append_escaped(out,
                   take(is_closed ? end : rest_.size() - unfinished_marker_size(rest_, {&quotes.end, 1})));
    if (!is_closed) run_out();
    take(quotes.end.size());
    out += '"';
    return true;
  }
  if (!is_at("\"") && !is_at("'")) return false;
  copy_quoted(out);
  return true;
}

void CallText::copy_members(std::string& out, Markers brackets, std::string_view assignment, int depth) {
  expect(brackets.begin);
  out += '{';
  for (const char* comma = ""; !accept(brackets.end); comma = ",") {
    std::string key;
    if (copy_string(key)) {
      expect(assignment);
    } else {
      key = Json(read_key(assignment)).dump();
    }
    out.append(comma).append(key).append(":");
    copy_literal(out, depth);
    if (!is_at(brackets.end)) expect(",");
  }
  out += '}';
}

void CallText::copy_literal(std::string& out, int depth) {
  require(depth < kMaxJsonDepth, "a value is nested too deeply");
  if (copy_string(out)) return;
  if (is_at("{")) return copy_members(out, {"{", "}"}, ":", depth + 1);
  if (accept("[")) {
    out += '[';
    for (const char* comma = ""; !accept("]"); comma = ",") {
      out += comma;
      copy_literal(out, depth + 1);
      if (!is_at("]")) expect(",");
    }
    out += ']';
    return;
  }
  const std::string_view word = peek_word(rest_.find_first_of(",)]}"));
  const std::optional<Json> value = parse_bare_value(word);
  // Gemma sometimes leaves out both of a string's quotes.
  require(value || (format_.arguments == ArgumentSyntax::Literal && !trimmed(word).empty() &&
                    word.find(format_.value.end) == std::string_view::npos),
          "a value is malformed");
  out += (value ? *value : Json(trimmed(word))).dump();
  take(word.size());
}

}  // namespace shoal::text
