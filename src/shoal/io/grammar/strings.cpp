#include "shoal/io/grammar/strings.h"

#include <algorithm>
#include <iomanip>

#include "shoal/core/json.h"
#include "shoal/core/strings.h"
#include "shoal/io/grammar/budget.h"
#include "shoal/io/grammar/pattern.h"

namespace shoal::grammar {
namespace {

// UTF-8 has no surrogates, though xgrammar would encode them.
const CharacterSet kSurrogates = {{0xD800, 0xDFFF}};
const CharacterSet kNeverBareInJson = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, kSurrogates[0]};

// Beyond this many, a class is counted instead of written out for each position.
constexpr int64_t kFewRepetitions = 16;

std::string class_of(const CharacterSet& set, bool as_negation) {
  std::ostringstream out;
  out << (as_negation ? "[^" : "[") << std::hex << std::setfill('0');
  for (const auto& [first, last] : as_negation ? complement(set) : set) {
    out << "\\U" << std::setw(8) << static_cast<uint32_t>(first);
    if (last > first) out << "-\\U" << std::setw(8) << static_cast<uint32_t>(last);
  }
  return out.str() + "]";
}

// xgrammar has a fast path for a repeated class, if it is written as a negation and a literal follows it.
std::string repeated_class(const CharacterSet& set, int64_t least, std::optional<int64_t> most) {
  if (least == 1 && !most) return class_of(set, false) + " " + class_of(set, false) + "*";
  const int64_t bound = most.value_or(least);
  const bool is_counted = bound > kFewRepetitions || (bound > 1 && set.back().last > 0xFFFF);
  const bool is_literal = set.size() == 1 && set[0].first == set[0].last && set[0].last < 0x80;
  return repeated(
      is_literal ? quote(std::string(1, static_cast<char>(set[0].first))) : class_of(set, is_counted), least,
      most);
}

// In JSON, a set's escaped characters are used only if it has no others. That keeps to the fast path.
std::string expression_of_characters(const Term& term, bool is_json) {
  const CharacterSet bare = without(term.characters, is_json ? kNeverBareInJson : kSurrogates);
  if (!bare.empty()) return repeated_class(bare, term.least, term.most);
  std::vector<std::string> escapes;
  for (const auto& [first, last] : without(term.characters, kSurrogates)) {
    for (char32_t code = first; code <= last; ++code) {
      const std::string quoted = Json(std::string(1, static_cast<char>(code))).dump();
      escapes.push_back(quote(quoted.substr(1, quoted.size() - 2)));
    }
  }
  require(!escapes.empty(), "it has a class that no character is sure to match");
  return repeated(any_of(escapes), term.least, term.most);
}

std::string expression_of(const std::vector<Branch>& branches, bool is_json, const std::string& ending = "") {
  std::vector<std::string> alternatives;
  for (const Branch& branch : branches) {
    std::string terms;
    for (const Term& term : branch.terms) {
      Budget::spend(100);
      terms += term.group.empty()
                   ? expression_of_characters(term, is_json)
                   : repeated("(" + expression_of(term.group, is_json) + ")", term.least, term.most);
      terms += ' ';
    }
    alternatives.push_back(terms.empty() && ending.empty() ? quote("") : terms + ending);
  }
  return any_of(alternatives);
}

// The least and the most characters that something matches. Both stop at kLargestCount.
struct Extent {
  int64_t least = 0, most = 0;
};

Extent extent_of(const Branch& branch) {
  Extent total;
  for (const Term& term : branch.terms) {
    Extent one = term.group.empty() ? Extent{1, 1} : Extent{kLargestCount, 0};
    for (const Branch& inner : term.group) {
      const Extent own = extent_of(inner);
      one = {std::min(one.least, own.least), std::max(one.most, own.most)};
    }
    const int64_t most = std::min(term.most.value_or(kLargestCount), kLargestCount);
    total = {std::min(total.least + one.least * term.least, kLargestCount),
             std::min(total.most + one.most * most, kLargestCount)};
  }
  return total;
}

// Narrows the counts of the branch's repeated classes until all that it matches has an allowed length. They
// share the room evenly. Returns false if that is not enough.
bool fit_length(Branch& branch, const Counts& length) {
  std::vector<Term*> elastic;
  for (Term& term : branch.terms) {
    if (term.group.empty() && term.most != term.least) elastic.push_back(&term);
  }
  const auto room_of = [](const Term* term) { return term->most.value_or(kLargestCount) - term->least; };
  std::ranges::sort(elastic, {}, room_of);

  int64_t missing = length.least - extent_of(branch).least;
  for (auto term = elastic.rbegin(); term != elastic.rend() && missing > 0; ++term) {
    const int64_t added = std::min(missing, room_of(*term));
    (*term)->least += added;
    missing -= added;
  }
  if (missing > 0) return false;
  if (!length.most || extent_of(branch).most <= *length.most) return true;

  std::vector<int64_t> rooms;
  for (Term* term : elastic) {
    rooms.push_back(room_of(term));
    term->most = term->least;
  }
  int64_t spare = *length.most - extent_of(branch).most;
  if (spare < 0) return false;
  for (int64_t index = 0; index < std::ssize(elastic); ++index) {
    const int64_t share = std::min(rooms[index], spare / (std::ssize(elastic) - index));
    *elastic[index]->most += share;
    spare -= share;
  }
  return true;
}

}  // namespace

std::string text_matching(std::string_view pattern) { return expression_of(parse_pattern(pattern), false); }

std::string json_string(Counts length, Rules& rules) {
  const CharacterSet bare = complement(kNeverBareInJson);
  // A count of characters that may be escapes would leave xgrammar's fast path, and be many times slower.
  if (length.most) return R"("\"" )" + repeated(class_of(bare, true), length.least, length.most) + R"( "\"")";

  const std::string digit = " [0-9a-fA-F]";
  const std::string escape = rules.add(concat(R"(["\\/bfnrt] | "u" [0-9a-cA-CefEF])", digit, digit, digit,
                                              R"( | "u" [dD] [0-7])", digit, digit, R"( | "u" [dD] [89abAB])",
                                              digit, digit, R"( "\\u" [dD] [c-fC-F])", digit, digit));
  // The lookahead only spares the matcher the tokens that could not go on after the closing quote.
  const std::string rest = rules.add_once("string", [&](const std::string& self) {
    return concat(R"("\"" | )", class_of(bare, true), " ", self, R"( | "\\" )", escape, " ", self,
                  R"( (= [,:}\] \n]))");
  });
  if (length.least == 0) return R"("\"" )" + rest;
  if (length.least == 1) return concat(R"("\"" ()", class_of(bare, true), R"( | "\\" )", escape, ") ", rest);
  const std::string start = R"("\"" )" + repeated(class_of(bare, true), length.least, std::nullopt);
  return any_of({start + R"( "\"")", concat(start, R"( "\\" )", escape, " ", rest)});
}

std::string json_string_matching(std::string_view pattern, Counts length) {
  const Term anything{.characters = complement({}), .least = 0, .most = std::nullopt};
  std::vector<Branch> fitting;
  for (Branch& branch : parse_pattern(pattern)) {
    if (!branch.anchors_start) branch.terms.insert(branch.terms.begin(), anything);
    if (!branch.anchors_end) branch.terms.push_back(anything);
    if (fit_length(branch, length)) fitting.push_back(std::move(branch));
  }
  require(!fitting.empty(), R"(it cannot be enforced together with "minLength" and "maxLength")");
  return R"("\"" )" + expression_of(fitting, true, R"("\"")");
}

std::string pattern_of_format(std::string_view format) {
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
      R"(|([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29))";
  const std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  const std::string clock = R"(T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,6}S))";
  const std::string label = "[A-Za-z0-9](-?[A-Za-z0-9])*";
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string hex = "[0-9a-fA-F]";
  const std::string group = hex + "{1,4}";
  const std::string site = "[a-z]{2,16}://[A-Za-z0-9.-]{1,253}";
  const std::string path = "/[A-Za-z0-9._~!$&'()*+,;=:@/?#%-]{0,1536}";

  if (format == "date") return "^" + date + "$";
  if (format == "time") return "^" + time + "$";
  if (format == "date-time") return concat("^", date, "T", time, "$");
  if (format == "duration") {
    return concat(R"(^P(\d{1,4}W|(\d{1,4}Y(\d{1,4}M(\d{1,4}D)?)?|\d{1,4}M(\d{1,4}D)?|\d{1,4}D)()", clock,
                  ")?|", clock, ")$");
  }
  if (format == "hostname") return concat("^", label, "(\\.", label, ")*$");
  if (format == "email") return R"(^[\w+-]+(\.[\w+-]+){0,3}@)" + concat("(", label, "\\.)+[A-Za-z]{2,16}$");
  if (format == "ipv4") return concat("^(", byte, "\\.){3}", byte, "$");
  if (format == "ipv6") {
    const std::string groups = concat("(", group, "(:", group, ")");
    return concat("^", groups, "{7})$|^", groups, "{0,2})?::", groups, "{0,3})?$|^", groups, "{3,5})::(",
                  group, ")?$");
  }
  if (format == "uuid") return concat("^", hex, "{8}(-", hex, "{4}){3}-", hex, "{12}$");
  if (format == "uuid4") {
    return concat("^", hex, "{8}-", hex, "{4}-4", hex, "{3}-[89abAB]", hex, "{3}-", hex, "{12}$");
  }
  if (format == "uri") return concat("^", site, "$|^", site, path, "$|^", site, ":\\d{1,4}", path, "$");
  return "";
}

}  // namespace shoal::grammar
