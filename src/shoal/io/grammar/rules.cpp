#include "shoal/io/grammar/rules.h"

#include <iomanip>

#include "shoal/core/strings.h"
#include "shoal/io/grammar/budget.h"
#include "shoal/io/grammar/xgrammar.h"
#include "shoal/io/text/tokenizer/unicode.h"

namespace shoal::grammar {
namespace {

constexpr size_t kMostRulesBytes = 2 << 20;

bool is_in_name(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' || letter == '-' ||
         letter == '.';
}

// Returns where the literal, class or comment that starts at `at` ends.
size_t end_of_quoted(std::string_view source, size_t at) {
  if (source[at] == '#') return std::min(source.find_first_of("\r\n", at), source.size());
  const char closer = source[at] == '[' ? ']' : '"';
  for (++at; at < source.size() && source[at] != closer;) at += source[at] == '\\' ? 2 : 1;
  return std::min(at + 1, source.size());
}

// xgrammar's own additions to GBNF do not survive this, and are not meant to: some of them only guide a reply
// and enforce nothing. A macro's name becomes that of an undefined rule, and the added spaces break up a
// rule's options and a lookahead.
std::string with_prefixed_names(std::string_view source, const std::string& prefix) {
  std::string result;
  for (size_t at = 0, end = 0; at < source.size(); at = end) {
    const char first = source[at];
    end = first == '"' || first == '[' || first == '#' ? end_of_quoted(source, at) : at + 1;
    const bool is_name = is_in_name(first) && std::isdigit(static_cast<unsigned char>(first)) == 0;
    while (is_name && end < source.size() && is_in_name(source[end])) ++end;
    // xgrammar would keep only the lower 32 bits of a count.
    const bool starts_number = std::isdigit(static_cast<unsigned char>(first)) != 0;
    require(!starts_number || std::min(source.find_first_not_of("0123456789", at), source.size()) - at < 10,
            "a count must be below 1000000000");
    if (is_name) result += prefix;
    result += source.substr(at, end - at);
    if (is_name || first == '(') result += ' ';
  }
  return result + '\n';
}

// Turns xgrammar's message into one about the user's text, whose columns were not those that it saw.
std::string in_users_terms(std::string message, const std::string& prefix) {
  for (size_t at = 0; (at = message.find(prefix, at)) != std::string::npos;) message.erase(at, prefix.size());
  if (const size_t at = message.find(", column "); at != std::string::npos) {
    message.erase(at, message.find(':', at) - at);
  }
  return message;
}

}  // namespace

std::string quote(std::string_view text) {
  require(text::find_invalid_utf8(text) == std::string::npos, "the text is not UTF-8; convert it");
  std::string quoted = "\"";
  for (const char letter : text) {
    if (static_cast<unsigned char>(letter) < ' ') {
      quoted += concat("\\u", std::hex, std::setw(4), std::setfill('0'), static_cast<int>(letter));
      continue;
    }
    if (letter == '"' || letter == '\\') quoted += '\\';
    quoted += letter;
  }
  return quoted + '"';
}

std::string any_of(const std::vector<std::string>& alternatives) {
  return alternatives.size() == 1 ? alternatives.front() : "(" + join(alternatives, " | ") + ")";
}

std::string repeated(const std::string& element, int64_t least, std::optional<int64_t> most) {
  if (most == 0) return quote("");
  if (most == 1) return least == 1 ? element : element + "?";
  if (most && *most < kLargestCount) return concat(element, "{", least, ",", *most, "}");
  return least == 0 ? element + "*" : concat(element, "{", least, ",}");
}

std::string Rules::new_name() { return "r" + std::to_string(count_++); }

void Rules::append(std::string_view lines) {
  if (text_.size() + lines.size() > kMostRulesBytes) throw OverBudget();
  text_ += lines;
}

void Rules::define(const std::string& name, std::string_view body) {
  append(concat(name, " ::= ", body, "\n"));
}

std::string Rules::add(const std::string& body) {
  return add_once(body, [&](const std::string&) { return body; });
}

std::string Rules::add_once(const std::string& key,
                            const std::function<std::string(const std::string&)>& body_for) {
  const auto [entry, is_new] = names_.try_emplace(key);
  if (is_new) {
    entry->second = new_name();
    define(entry->second, body_for(entry->second));
  }
  return entry->second;
}

std::string Rules::add_gbnf(std::string_view source) {
  require(source.find('\0') == std::string_view::npos, "the grammar has a NUL character; write it as \\0");
  const std::string prefix = new_name() + "--";
  const std::string renamed = with_prefixed_names(source, prefix);
  try {
    parse_rules(renamed, prefix + "root");
  } catch (const InputError& error) {
    reject(in_users_terms(error.what(), prefix));
  }
  append(renamed);
  return prefix + "root";
}

}  // namespace shoal::grammar
