// The filter that turns web and mail addresses into links.

#include <set>

#include "shoal/core/strings.h"
#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"
#include "shoal/io/text/tokenizer/pattern.h"

namespace shoal::text::jinja {
namespace {

bool matches(const Pattern& pattern, std::string_view word) {
  bool found = false;
  pattern(word, [&](Range /*match*/) { found = true; });
  return found;
}

bool is_web_address(std::string_view word) {
  static const Pattern pattern = regex_pattern(
      R"((?i)\A(?:)"
      R"((?:https?://|www\.)(?:[\w%-]++\.)*(?:[a-z]{2,63}|xn--[\w%]{2,59}))"  // With a scheme or www.
      R"(|(?:[\w%-]{2,63}\.)+(?:com|edu|gov|info|int|mil|net|org))"           // With a well-known domain.
      R"(|https?://(?:(?:\d{1,3}\.){3}\d{1,3}|\[(?:\h{0,4}:){2}(?>\h{0,4}:?){1,6}\]))"  // An IP address.
      R"()(?::\d{1,5})?(?:[/?#]|\z))");
  return matches(pattern, word);
}

bool is_mail_address(std::string_view word) {
  static const Pattern domain = regex_pattern(R"(\A\w[\w.-]*\.\w++\z)");
  const size_t at = word.rfind('@');
  return at != word.npos && at > 0 && matches(domain, word.substr(at + 1));
}

size_t occurrences(std::string_view text, std::string_view part) {
  size_t count = 0;
  for (size_t at = text.find(part); at != text.npos; at = text.find(part, at + 1)) ++count;
  return count;
}

// The word without surrounding brackets and punctuation, except brackets that close ones inside it.
std::string_view core_of(std::string_view word) {
  while (word.starts_with("&lt;") || word.starts_with('(') || word.starts_with('<')) {
    word.remove_prefix(word[0] == '&' ? 4 : 1);
  }
  size_t end = word.size();
  while (word.substr(0, end).ends_with("&gt;") ||
         (end > 0 && std::string_view(")>.,").find(word[end - 1]) != word.npos)) {
    end -= word[end - 1] == ';' ? 4 : 1;
  }
  constexpr std::pair<std::string_view, std::string_view> kBrackets[] = {
      {"(", ")"}, {"<", ">"}, {"&lt;", "&gt;"}};
  for (const auto& [opener, closer] : kBrackets) {
    size_t num_open = occurrences(word.substr(0, end), opener);
    if (num_open <= occurrences(word.substr(0, end), closer)) continue;
    for (; num_open > 0 && word.find(closer, end) != word.npos; --num_open)
      end = word.find(closer, end) + closer.size();
  }
  return word.substr(0, end);
}

std::string link_attributes(Call& call) {
  std::set<std::string> relations = {"noopener"};
  if (call.flag(1)) relations.insert("nofollow");
  for (const Value& word :
       iterate(invoke_string_method("split", call.text_or(3, ""), {}, call.runtime), call.budget)) {
    relations.insert(word.as_string());
  }
  std::string text = " rel=\"" + escape(join(relations, " "), call.budget).as_string() + '"';
  if (call.flag(2)) text += " target=\"" + escape(call[2], call.budget).as_string() + '"';
  return text;
}

std::string linked(std::string_view word, const std::string& attributes, const Items& schemes, Call& call) {
  if (is_web_address(word)) {
    const std::string_view shown = first_characters(word, call.integer_or(0, INT64_MAX));
    const bool has_scheme = word.starts_with("http://") || word.starts_with("https://");
    return concat("<a href=\"", has_scheme ? "" : "https://", word, '"', attributes, '>', shown,
                  shown == word ? "" : "...", "</a>");
  }
  const std::string_view address = word.substr(word.starts_with("mailto:") ? 7 : 0);
  const bool is_other =
      address == word && (word.starts_with("www.") || word.starts_with('@') || word.find(':') != word.npos);
  if (!is_other && is_mail_address(address))
    return concat("<a href=\"mailto:", address, "\">", address, "</a>");
  for (const Value& scheme : schemes) {
    call.budget.spend(1 + scheme.extent());
    if (word.size() > scheme.extent() && word.starts_with(scheme.as_string())) {
      return concat("<a href=\"", word, '"', attributes, '>', word, "</a>");
    }
  }
  return std::string(word);
}

}  // namespace

Value urlize(Call& call) {
  const std::string attributes = link_attributes(call);
  const Items schemes = call.has(4) ? iterate(call[4], call.budget) : Items{};
  const Value escaped = escape(call.subject, call.budget);
  call.budget.spend(8 * escaped.extent());
  std::string text;
  for (std::string_view rest = escaped.as_string(); !rest.empty(); require_text_fits(text.size())) {
    const std::string_view word = take_while(rest, [](std::string_view next) { return !is_space(next); });
    const std::string_view core = core_of(word);
    text.append(word.begin(), core.begin())
        .append(linked(core, attributes, schemes, call))
        .append(core.end(), word.end());
    text += take_while(rest, is_space);
  }
  return paid(call.runtime.autoescape ? Value::markup(std::move(text)) : std::move(text), call.budget);
}

}  // namespace shoal::text::jinja
