#include "shoal/io/text/jinja/lexer.h"

#include <unicode/uchar.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "shoal/core/encoding.h"
#include "shoal/io/text/jinja/budget.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

// Every line ending becomes "\n", and the final one is dropped.
std::string normalize(std::string_view source, int& line) {
  std::string text;
  for (line = 1; !source.empty();) {
    const std::string_view character = source.starts_with("\r\n") ? "\r\n" : first_character(source);
    source.remove_prefix(character.size());
    const bool ends_line = character == "\n" || character == "\r" || character == "\r\n";
    require(ends_line || code_point_of(character) >= 0, "the text is not UTF-8; save the file as UTF-8");
    text += ends_line ? "\n" : character;
    if (ends_line) ++line;
  }
  if (text.ends_with('\n')) text.pop_back();
  line = 1;
  return text;
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(normalize(source, line)), rest_(source_), line_(line) {}

  std::vector<Token> run() && {
    while (!rest_.empty()) {
      read_text();
      if (!rest_.empty()) read_tag();
    }
    emit(Token::Kind::End, "the end of the template");
    return std::move(tokens_);
  }

 private:
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }
  void emit(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }
  void skip_space() { take(rest_.size() - trim_left(rest_).size()); }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool accept(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    take(text.size());
    return true;
  }

  void read_text() {
    size_t end = rest_.find('{');
    while (end != std::string::npos && peek(end + 1) != '{' && peek(end + 1) != '%' && peek(end + 1) != '#') {
      end = rest_.find('{', end + 1);
    }
    take_text(end);
  }

  // `end` is where the next tag starts, if there is one.
  void take_text(size_t end) {
    std::string_view text = rest_.substr(0, end);
    if (end != std::string::npos && peek(end + 2) == '-') {
      text = trim_right(text);
    } else if (end != std::string::npos && peek(end + 1) != '{' && peek(end + 2) != '+') {
      text = without_indentation(text);
    }
    if (!text.empty()) emit(Token::Kind::Text, text);
    take(end);
  }

  std::string_view without_indentation(std::string_view text) const {
    const size_t line_start = text.rfind('\n') + 1;
    const size_t offset = source_.size() - rest_.size();
    const bool starts_line = line_start > 0 || offset == 0 || source_[offset - 1] == '\n';
    return starts_line && trim_left(text.substr(line_start)).empty() ? text.substr(0, line_start) : text;
  }

  // If a block tag that holds only `word` starts at `at`, where its closer starts. Otherwise 0.
  size_t closer_of_bare_tag(size_t at, std::string_view word) const {
    std::string_view inside =
        trim_left(rest_.substr(at + (peek(at + 2) == '-' || peek(at + 2) == '+' ? 3 : 2)));
    if (peek(at + 1) != '%' || !inside.starts_with(word)) return 0;
    inside = trim_left(inside.substr(word.size()));
    const bool closes = inside.starts_with("%}") || inside.starts_with("-%}") || inside.starts_with("+%}");
    return closes ? rest_.size() - inside.size() : 0;
  }

  void read_raw() {
    // Unlike any other block tag, this one keeps the line break that follows it.
    take(closer_of_bare_tag(0, "raw"));
    const bool trims = accept("-");
    require(accept("%}"), "'raw' cannot end with '+'");
    if (trims) skip_space();
    size_t end = rest_.find("{%");
    while (end != std::string::npos && closer_of_bare_tag(end, "endraw") == 0)
      end = rest_.find("{%", end + 2);
    require(end != std::string::npos, "this block has no 'endraw'");
    take_text(end);
    take(closer_of_bare_tag(0, "endraw"));
    const char sign = peek();
    take(sign == '%' ? 2 : 3);
    trim_after_tag(sign);
  }

  void read_tag() {
    if (closer_of_bare_tag(0, "raw") != 0) return read_raw();
    const std::string_view opener = take(2);
    if (peek() == '-' || peek() == '+') take(1);
    if (opener == "{#") return skip_comment();
    const bool is_block = opener == "{%";
    const int first_line = line_;
    emit(is_block ? Token::Kind::BlockOpen : Token::Kind::OutputOpen, opener);
    open_braces_ = 0;
    for (skip_space(); open_braces_ > 0 || !accept_close(is_block ? "%}" : "}}"); skip_space()) {
      if (rest_.empty()) {
        line_ = first_line;
        reject("'", opener, "' is never closed");
      }
      read_token();
    }
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    require(end != std::string::npos, "'{#' is never closed");
    const char sign = end > 0 ? rest_[end - 1] : '\0';
    take(end + 2);
    trim_after_tag(sign);
  }

  bool accept_close(std::string_view closer) {
    const bool is_block = closer == "%}";
    const char sign = peek() == '-' || (is_block && peek() == '+') ? peek() : '\0';
    if (!rest_.substr(sign ? 1 : 0).starts_with(closer)) return false;
    emit(Token::Kind::Close, closer);
    take(sign ? 3 : 2);
    if (is_block || sign) trim_after_tag(sign);
    return true;
  }

  void trim_after_tag(char sign) {
    if (sign == '-') skip_space();
    if (sign != '+') accept("\n");
  }

  void read_token() {
    if (peek() == '\'' || peek() == '"') return read_string();
    if (is_digit(peek())) return read_number();
    if (const size_t size = name_size()) return emit(Token::Kind::Name, take(size));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (accept(pair)) return emit(Token::Kind::Symbol, pair);
    }
    if (std::string_view("+-*/%~<>=.,:|()[]{}").find(peek()) == std::string::npos) {
      reject("unexpected character '", first_character(rest_), "'");
    }
    if (peek() == '{') ++open_braces_;
    if (peek() == '}') --open_braces_;
    emit(Token::Kind::Symbol, take(1));
  }

  size_t name_size() const {
    std::string_view rest = rest_;
    take_while(rest, [&](std::string_view next) {
      return is_in_identifier(code_point_of(next), next.data() == rest_.data());
    });
    return rest_.size() - rest.size();
  }

  void read_number() {
    if (peek() == '0' && std::string_view("bBoOxX").find(peek(1)) != std::string::npos) {
      size_t size = 2;
      while (std::isxdigit(static_cast<unsigned char>(peek(size))) || peek(size) == '_') ++size;
      return emit(Token::Kind::Integer, take(size));
    }
    const auto after_digits = [&](size_t at) {
      while (is_digit(peek(at)) || (peek(at) == '_' && is_digit(peek(at + 1)))) ++at;
      return at;
    };
    const size_t whole = after_digits(0);
    size_t size = whole;
    if (tokens_.back().text != ".") {  // `rows.0.1` is two indices.
      if (peek(size) == '.' && is_digit(peek(size + 1))) size = after_digits(size + 1);
      const size_t exponent = size + (peek(size + 1) == '+' || peek(size + 1) == '-' ? 2 : 1);
      if ((peek(size) | 0x20) == 'e' && is_digit(peek(exponent))) size = after_digits(exponent);
    }
    emit(size == whole ? Token::Kind::Integer : Token::Kind::Real, take(size));
  }

  void read_string() {
    const int first_line = line_;
    const std::string_view quote = take(1);
    std::string value;
    while (!accept(quote)) {
      if (rest_.empty()) {
        line_ = first_line;
        reject("a string is never closed");
      }
      if (accept("\\")) {
        read_escape(value);
      } else {
        value += take(1);
      }
    }
    tokens_.push_back({Token::Kind::String, std::move(value), first_line});
  }

  void read_escape(std::string& value) {
    if (const size_t at = std::string_view("\\'\"abfnrtv").find(peek()); at != std::string::npos) {
      value += "\\'\"\a\b\f\n\r\t\v"[at];
      take(1);
    } else if (const size_t width = std::string_view("xuU").find(peek()); width != std::string::npos) {
      take(1);
      read_code_point(value, 16, size_t{2} << width);
    } else if (peek() >= '0' && peek() <= '7') {
      const std::string_view digits = rest_.substr(0, 3);
      read_code_point(value, 8, std::min(digits.size(), digits.find_first_not_of("01234567")));
    } else if (accept("N{")) {
      require(++num_named_ <= kMaxNamedCharacters, "more than ", kMaxNamedCharacters,
              " characters are named");
      const std::string name(take(rest_.find('}')));
      UErrorCode status = U_ZERO_ERROR;
      const UChar32 code = u_charFromName(U_UNICODE_CHAR_NAME, name.c_str(), &status);
      require(U_SUCCESS(status) && accept("}"), "no character has the name '", first_characters(name, 100),
              "'");
      append_utf8(value, code);
    } else if (!accept("\n")) {
      value += '\\';
    }
  }

  void read_code_point(std::string& value, int base, size_t num_digits) {
    const std::string_view digits = take(first_characters(rest_, num_digits).size());
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    const bool is_character = code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
    require(end == digits.data() + num_digits && is_character, "the escape '", digits,
            "' is not a character");
    append_utf8(value, code);
  }

  static constexpr int kMaxNamedCharacters = 1000;  // Each takes a search of all of Unicode.

  const std::string source_;
  std::string_view rest_;
  int& line_;
  int open_braces_ = 0;  // Inside a mapping, "}}" does not close the tag.
  int num_named_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) { return Lexer(source, line).run(); }

}  // namespace shoal::text::jinja
