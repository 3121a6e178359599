#include "shoal/io/config/lenient_json.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string>

#include "shoal/core/encoding.h"
#include "shoal/core/error.h"
#include "shoal/core/strings.h"

namespace shoal::config {
namespace {

// These appear in configs that were copied from a web page.
constexpr std::string_view kNoBreakSpace = "\u00a0";
constexpr std::string_view kCurlyQuotes[] = {"\u201c", "\u201d", "\u2018", "\u2019"};

std::optional<Json> parse_literal(std::string_view word) {
  if (word == "true" || word == "True") return Json(true);
  if (word == "false" || word == "False") return Json(false);
  if (word == "null" || word == "None") return Json(nullptr);
  if (const auto integer = shoal::parse_number<int64_t>(word)) return Json(*integer);
  // JSON cannot hold infinity, so "inf" stays a string.
  const std::optional<double> number = parse_number(word);
  if (number && std::isfinite(*number)) return Json(*number);
  return std::nullopt;
}

class Parser {
 public:
  Parser(std::string_view text, std::string_view source) : text_(text), source_(source) {}

  Json parse() {
    skip_blanks();
    if (at_end()) error(at_, "the file is empty; a config is an object such as {\"train_batch_size\": 8}");
    if (looking_at("[")) error(at_, "a config is an object in braces, not a list");
    Json root = looking_at("{") ? object(1) : members(1);
    skip_blanks();
    if (!at_end()) error(at_, "text after the end of the config; check that the braces pair up");
    return root;
  }

 private:
  template <typename... Parts>
  [[noreturn]] void error(size_t offset, const Parts&... message) const {
    int line = 1;
    int column = 1;
    for (size_t i = 0; i < offset; ++i) {
      if (text_[i] == '\n' || (text_[i] == '\r' && !text_.substr(i).starts_with("\r\n"))) {
        ++line;
        column = 1;
      } else if ((text_[i] & 0xc0) != 0x80) {
        ++column;
      }
    }
    reject(source_, " line ", line, ", column ", column, ": ", message...);
  }

  bool at_end() const { return at_ == text_.size(); }
  bool looking_at(std::string_view start) const { return text_.substr(at_).starts_with(start); }
  bool at_one_of(std::string_view letters) const {
    return !at_end() && letters.find(text_[at_]) != std::string_view::npos;
  }
  bool at_comment() const { return looking_at("#") || looking_at("//") || looking_at("/*"); }
  bool at_space() const { return at_one_of(" \t\r\n") || looking_at(kNoBreakSpace); }

  bool take(std::string_view start) {
    if (!looking_at(start)) return false;
    at_ += start.size();
    return true;
  }

  void skip_blanks() {
    while (at_space() || at_comment()) {
      if (looking_at("/*")) {
        const size_t close = text_.find("*/", at_ + 2);
        if (close == std::string_view::npos) error(at_, "this comment is never closed");
        at_ = close + 2;
      } else if (at_comment()) {
        at_ = std::min(text_.find_first_of("\r\n", at_), text_.size());
      } else if (!take(kNoBreakSpace)) {
        ++at_;
      }
    }
  }

  void skip_separator() {
    skip_blanks();
    take(",");
    skip_blanks();
  }

  Json value(int depth) {
    if (depth > kMaxJsonDepth) error(at_, "the config nests more than ", kMaxJsonDepth, " levels deep");
    if (looking_at("{")) return object(depth);
    if (looking_at("[")) return list(depth);
    if (at_one_of("\"'")) return quoted();
    return bare_value();
  }

  Json object(int depth) {
    const size_t start = at_++;
    Json result = members(depth);
    if (!take("}")) error(start, "this { is never closed");
    return result;
  }

  Json members(int depth) {
    Json result = Json::object();
    for (skip_blanks(); !at_end() && !looking_at("}"); skip_separator()) {
      const size_t start = at_;
      const std::string key = at_one_of("\"'") ? quoted() : std::string(word("a key"));
      if (result.contains(key)) error(start, "the key \"", key, "\" is given twice; remove one");
      skip_blanks();
      if (!take(":")) error(start, "expected a colon after the key \"", key.substr(0, 60), "\"");
      skip_blanks();
      result[key] = value(depth + 1);
    }
    return result;
  }

  Json list(int depth) {
    const size_t start = at_++;
    Json result = Json::array();
    for (skip_blanks(); !take("]"); skip_separator()) {
      if (at_end() || at_one_of("}:")) error(start, "this [ is never closed");
      result.push_back(value(depth + 1));
    }
    return result;
  }

  std::string_view word(std::string_view expected) {
    if (std::ranges::any_of(kCurlyQuotes, [&](std::string_view quote) { return looking_at(quote); })) {
      error(at_, "a curly quotation mark; use a straight one (\")");
    }
    if (looking_at("```")) error(at_, "a Markdown fence; remove it");
    const size_t start = at_;
    while (!at_end() && !at_space() && !at_comment() && !at_one_of(",:{}[]\"'")) ++at_;
    if (at_ == start) error(start, "expected ", expected);
    return text_.substr(start, at_ - start);
  }

  // An unquoted value: a number, a constant, or text up to a comma, closing bracket, comment or line end.
  Json bare_value() {
    const size_t start = at_;
    if (const std::optional<Json> literal = parse_literal(word("a value"))) return *literal;
    size_t end = at_;
    while (!at_end() && !at_one_of(",}]\r\n") && !(at_ > end && at_comment())) {
      // Unquoted text with these characters has probably run into the next key.
      if (at_one_of("\"{[") || looking_at(": ")) error(start, "expected a value; put text in quotes");
      if (!at_one_of(" \t")) end = at_ + 1;
      ++at_;
    }
    return std::string(text_.substr(start, end - start));
  }

  std::string quoted() {
    const size_t start = at_++;
    std::string result;
    while (!take(text_.substr(start, 1))) {
      if (at_end() || at_one_of("\r\n")) error(start, "this quotation mark is not closed on its line");
      if (looking_at("\\")) {
        append_utf8(result, escape());
      } else {
        result += text_[at_++];
      }
    }
    return result;
  }

  char32_t escape() {
    constexpr std::string_view kWritten = "\"'\\/bfnrt";
    constexpr std::string_view kMeant = "\"'\\/\b\f\n\r\t";
    const size_t start = at_++;
    if (at_one_of(kWritten)) return kMeant[kWritten.find(text_[at_++])];
    if (!take("u")) error(start, "unknown escape; write a backslash as \\\\");
    const char32_t first = code_unit(start);
    if (first < 0xd800 || first > 0xdfff) return first;
    const char32_t second = first < 0xdc00 && take("\\u") ? code_unit(start) : 0;
    if (second < 0xdc00 || second > 0xdfff) error(start, "half of a surrogate pair");
    return 0x10000 + ((first - 0xd800) << 10) + (second - 0xdc00);
  }

  char32_t code_unit(size_t escape_start) {
    const std::string_view digits = text_.substr(at_, 4);
    uint32_t unit = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
    if (end - digits.begin() != 4) error(escape_start, "\\u needs four hexadecimal digits");
    at_ += 4;
    return unit;
  }

  std::string_view text_;
  std::string_view source_;
  size_t at_ = 0;
};

}  // namespace

Json parse_lenient_json(std::string_view text, std::string_view source) {
  return Parser(text, source).parse();
}

std::optional<double> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  const std::optional<double> number = shoal::parse_number<double>(text);
  return number && std::isnan(*number) ? std::nullopt : number;
}

}  // namespace shoal::config
