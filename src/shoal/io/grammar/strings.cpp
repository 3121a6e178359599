#include "shoal/io/grammar/strings.h"

#include <algorithm>
#include <iomanip>
#include <span>

#include "shoal/core/json.h"
#include "shoal/core/strings.h"
#include "shoal/io/grammar/budget.h"
#include "shoal/io/grammar/pattern.h"

namespace shoal::grammar {
namespace {

// UTF-8 has no surrogates, though xgrammar would encode them.
const CharacterSet kSurrogates = {{0xD800, 0xDFFF}};
const CharacterSet kNeverBareInJson = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, kSurrogates[0]};

// xgrammar's regular expressions take a range across these for one that includes overlong UTF-8.
const CharacterSet kLastOfTheirLength = {{0x7FF, 0x7FF}, {0xFFFF, 0xFFFF}};

// Beyond this many, a class is counted instead of getting a mask for each position.
constexpr int64_t kFewRepetitions = 16;

// The inside of a class. EBNF and regular expressions spell a code point differently.
std::string ranges_of(const CharacterSet& set, bool is_ebnf) {
  const auto spell = [&](uint32_t code) {
    return is_ebnf ? concat("\\U", std::hex, std::setfill('0'), std::setw(8), code)
                   : concat("\\u{", std::hex, code, "}");
  };
  std::string ranges;
  for (const auto& [first, last] : set)
    ranges += last == first ? spell(first) : spell(first) + "-" + spell(last);
  return ranges;
}

// xgrammar has a fast path for a counted class, if it is written as a negation and a literal follows it.
std::string ebnf_class(const CharacterSet& set) {
  return "[^" + ranges_of(complement(set), /*is_ebnf=*/true) + "]";
}

// Those that can be written as themselves.
CharacterSet bare_characters(const Term& term, bool is_json) {
  return without(term.characters, is_json ? kNeverBareInJson : kSurrogates);
}

// In JSON, a set's escaped characters are used only if it has no others.
std::string regex_of_character(const Term& term, bool is_json) {
  const CharacterSet bare = without(bare_characters(term, is_json), kLastOfTheirLength);
  if (!bare.empty()) return "[" + ranges_of(bare, /*is_ebnf=*/false) + "]";
  std::vector<std::string> escapes;
  for (const auto& [first, last] : term.characters) {
    for (char32_t code = first; code <= last && code < 0x80; ++code) {
      const std::string quoted = Json(std::string(1, static_cast<char>(code))).dump();
      escapes.push_back(code == '\\' ? R"(\\\\)" : "\\" + quoted.substr(1, quoted.size() - 2));
    }
  }
  require(!escapes.empty(), "it has a class that no character is sure to match");
  return "(" + join(escapes, "|") + ")";
}

std::string regex_of(std::span<const Term> terms, bool is_json) {
  std::string regex;
  for (const Term& term : terms) {
    std::vector<std::string> branches;
    branches.reserve(term.group.size());
    for (const Branch& branch : term.group) branches.push_back(regex_of(branch.terms, is_json));
    const std::string one =
        branches.empty() ? regex_of_character(term, is_json) : "(" + join(branches, "|") + ")";
    Budget::spend(16 * std::ssize(one));
    if (term.most && *term.most < kLargestCount) {
      regex += term.least == 1 && term.most == 1 ? one : concat(one, "{", term.least, ",", *term.most, "}");
    } else if (term.least <= 1) {
      regex += one + (term.least == 1 ? "+" : "*");
    } else {
      regex += concat(one, "{", term.least, "}", one, "*");  // xgrammar's {2,} allows too much after a group.
    }
  }
  return regex;
}

// One automaton is quickest to follow, since no token runs from one rule into another. But each of its states
// costs a pass over the vocabulary, so a branch that counts many characters is written as EBNF.
std::string expression_of(const Branch& branch, bool is_json) {
  const auto is_class = [&](const Term& term) { return !bare_characters(term, is_json).empty(); };
  const auto is_counted = [&](const Term& term) {
    const int64_t bound = term.most.value_or(term.least);
    return is_class(term) && (bound > kFewRepetitions || (bound > 1 && term.characters.back().last > 0xFFFF));
  };
  const auto automaton = [](const std::string& regex) { return "Regex(" + quote(regex) + ")"; };
  const std::string closer = is_json ? "\"" : "";
  if (std::ranges::none_of(branch.terms, is_counted))
    return automaton(regex_of(branch.terms, is_json) + closer);

  std::string sequence;
  for (const Term& term : branch.terms) {
    Budget::spend(1000);
    const CharacterSet bare = bare_characters(term, is_json);
    if (bare.empty()) {
      sequence += automaton(regex_of({&term, 1}, is_json));
    } else {
      const bool is_literal = bare.back().last == bare.front().first && bare.front().first < 0x80;
      sequence += repeated(
          is_literal ? quote(std::string(1, static_cast<char>(bare.front().first))) : ebnf_class(bare),
          term.least, term.most);
    }
    sequence += ' ';
  }
  return sequence + quote(closer);
}

std::string expression_of(const std::vector<Branch>& branches, bool is_json) {
  std::vector<std::string> alternatives;
  alternatives.reserve(branches.size());
  for (const Branch& branch : branches) alternatives.push_back(expression_of(branch, is_json));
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

// Libraries write these patterns for their own types, so a user cannot remove the lookaheads. Each stands for
// one that matches only texts which it matches too.
std::string without_lookaheads(std::string_view pattern, Counts length) {
  constexpr std::string_view kEmailOfZod =
      R"(^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$)";
  constexpr std::string_view kDecimalOfPydantic = R"(^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$)";
  if (pattern == kEmailOfZod) return pattern_of_format("email", length);
  return std::string(pattern == kDecimalOfPydantic ? R"(^-?\d+(\.\d+)?$)" : pattern);
}

// No group is repeated, so fit_length() can shorten it.
std::string short_email() {
  const std::string word = "[A-Za-z0-9]+";
  std::vector<std::string> forms;
  for (const char* mailbox : {R"([\w+-]+)", R"([\w+-]+\.[\w+-]+)"}) {
    std::string site = word;
    for (int words = 1; words <= 3; ++words, site += "[.-]" + word) {
      forms.push_back(concat("^", mailbox, "@", site, "\\.[A-Za-z]{2,16}$"));
    }
  }
  return join(forms, "|");
}

}  // namespace

std::string text_matching(std::string_view pattern) { return expression_of(parse_pattern(pattern), false); }

std::string json_string(Counts length, Rules& rules) {
  const CharacterSet bare = complement(kNeverBareInJson);
  // A count of characters that may be escapes would leave xgrammar's fast path, and be many times slower.
  if (length.most) return R"("\"" )" + repeated(ebnf_class(bare), length.least, length.most) + R"( "\"")";

  const std::string digit = " [0-9a-fA-F]";
  const std::string escape = rules.add(concat(R"(["\\/bfnrt] | "u" [0-9a-cA-CefEF])", digit, digit, digit,
                                              R"( | "u" [dD] [0-7])", digit, digit, R"( | "u" [dD] [89abAB])",
                                              digit, digit, R"( "\\u" [dD] [c-fC-F])", digit, digit));
  // The lookahead only spares the matcher the tokens that could not go on after the closing quote.
  const std::string rest = rules.add_once("string", [&](const std::string& self) {
    return concat(R"("\"" | )", ebnf_class(bare), " ", self, R"( | "\\" )", escape, " ", self,
                  R"( (= [,:}\] \n]))");
  });
  if (length.least == 0) return R"("\"" )" + rest;
  if (length.least == 1) return concat(R"("\"" ()", ebnf_class(bare), R"( | "\\" )", escape, ") ", rest);
  const std::string start = R"("\"" )" + repeated(ebnf_class(bare), length.least, std::nullopt);
  return any_of({start + R"( "\"")", concat(start, R"( "\\" )", escape, " ", rest)});
}

std::string json_string_matching(std::string_view pattern, Counts length) {
  const Term anything{.characters = complement({}), .least = 0, .most = std::nullopt};
  std::vector<Branch> fitting;
  for (Branch& branch : parse_pattern(without_lookaheads(pattern, length))) {
    if (!branch.anchors_start) branch.terms.insert(branch.terms.begin(), anything);
    if (!branch.anchors_end) branch.terms.push_back(anything);
    if (fit_length(branch, length)) fitting.push_back(std::move(branch));
  }
  require(!fitting.empty(), R"(it cannot be enforced together with "minLength" and "maxLength")");
  return R"("\"" )" + expression_of(fitting, true);
}

std::string pattern_of_format(std::string_view format, Counts length) {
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
  if (format == "email" && length.most) return short_email();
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
