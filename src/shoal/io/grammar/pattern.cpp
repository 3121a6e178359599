#include "shoal/io/grammar/pattern.h"

#include <algorithm>

#include "shoal/core/strings.h"
#include "shoal/io/grammar/budget.h"
#include "shoal/io/grammar/rules.h"
#include "shoal/io/text/tokenizer/unicode.h"

namespace shoal::grammar {
namespace {

constexpr char32_t kLastCodePoint = 0x10FFFF;
constexpr int kDeepestGroup = 64;

CharacterSet united(CharacterSet ranges, const CharacterSet& more = {}) {
  ranges.insert(ranges.end(), more.begin(), more.end());
  std::ranges::sort(ranges, {}, &CodeRange::first);
  CharacterSet set;
  for (const CodeRange& range : ranges) {
    if (set.empty() || range.first > set.back().last + 1) set.push_back(range);
    set.back().last = std::max(set.back().last, range.last);
  }
  return set;
}

// What \d, \w, \s or their capitals match in every dialect or, if `in_any` is set, in at least one.
CharacterSet shorthand(char letter, bool in_any) {
  if (std::isupper(letter) != 0)
    return complement(shorthand(static_cast<char>(std::tolower(letter)), !in_any));
  if (letter == 's') {
    if (!in_any) return {{'\t', '\r'}, {' ', ' '}};
    return {{'\t', '\r'},     {0x1C, ' '},      {0x85, 0x85},     {0xA0, 0xA0},
            {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F},
            {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
  }
  CharacterSet set = {{'0', '9'}};
  if (letter == 'w') set.insert(set.end(), {{'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
  if (in_any) set.push_back({0x80, kLastCodePoint});
  return set;
}

class PatternParser {
 public:
  explicit PatternParser(std::string_view pattern) : rest_(pattern) {}

  std::vector<Branch> parse() {
    std::vector<Branch> branches = read_branches(0);
    require(rest_.empty(), "it has a ) that closes no group");
    return branches;
  }

 private:
  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  std::vector<Branch> read_branches(int depth) {
    require(depth <= kDeepestGroup, "its groups are nested more than ", kDeepestGroup, " deep");
    std::vector<Branch> branches;
    do {
      branches.push_back(read_branch(depth));
    } while (take("|"));
    return branches;
  }

  // An anchor changes nothing if it stands at an end of the whole text. Nowhere else can it be expressed.
  Branch read_branch(int depth) {
    constexpr const char* kMisplaced = "^ and $ can be enforced only at its start and its end";
    Branch branch;
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      Budget::spend();
      if (take("^") || take("\\A")) {
        require(branch.terms.empty(), kMisplaced);
        branch.anchors_start = true;
      } else if (take("$") || take("\\Z") || take("\\z")) {
        branch.anchors_end = true;
      } else {
        require(!branch.anchors_end, kMisplaced);
        Term term = read_atom(depth);
        read_count(term);
        const bool starts = std::ranges::any_of(term.group, &Branch::anchors_start);
        const bool ends = std::ranges::any_of(term.group, &Branch::anchors_end);
        require((!starts || branch.terms.empty()) && (term.most == 1 || !(starts || ends)), kMisplaced);
        branch.anchors_start |= starts;
        branch.anchors_end |= ends;
        branch.terms.push_back(std::move(term));
      }
    }
    return branch;
  }

  Term read_atom(int depth) {
    if (take("(")) {
      read_group_kind();
      Term term{.group = read_branches(depth + 1)};
      require(take(")"), "it has a ( that is never closed");
      return term;
    }
    if (take("[")) return {.characters = read_class()};
    if (take(".")) return {.characters = complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
    require(std::string_view("*+?").find(rest_[0]) == std::string_view::npos, "it has a ", rest_[0],
            " with nothing to repeat");
    return {.characters = read_member(/*is_negated=*/false)};
  }

  void read_group_kind() {
    if (!take("?") || take(":")) return;
    require(!take("=") && !take("!") && !take("<=") && !take("<!"), "a lookaround cannot be enforced");
    require(take("<") || take("P<"), "flags and special groups, such as (?i), cannot be enforced");
    const size_t end = rest_.find('>');
    require(end != std::string_view::npos, "a group's name has no closing >");
    rest_.remove_prefix(end + 1);
  }

  CharacterSet read_class() {
    const bool is_negated = take("^");
    require(!rest_.starts_with("]"), "it has an empty class; write a ] in a class as \\]");
    CharacterSet ranges;
    while (!take("]")) {
      require(!rest_.empty(), "it has a [ that is never closed");
      require(!rest_.starts_with("[:"), "a POSIX class, such as [:alpha:], cannot be enforced");
      CharacterSet member = read_member(is_negated);
      if (rest_.size() > 1 && rest_[1] != ']' && is_single(member) && take("-")) {
        const CharacterSet last = read_member(is_negated);
        require(is_single(last) && last[0].first >= member[0].first, "it has a range that is out of order");
        member[0].last = last[0].last;
      }
      ranges.insert(ranges.end(), member.begin(), member.end());
    }
    return is_negated ? complement(united(ranges)) : united(ranges);
  }

  static bool is_single(const CharacterSet& set) { return set.size() == 1 && set[0].first == set[0].last; }

  // One character, or an escape.
  CharacterSet read_member(bool is_negated) {
    const bool is_escaped = take("\\");
    require(!rest_.empty(), "it ends with a backslash");
    const text::Character character = text::character_at(rest_, 0);
    require(character.valid, "it is not UTF-8; convert it");
    const char letter = rest_[0];
    rest_.remove_prefix(character.length);
    char32_t code = character.code_point;
    if (is_escaped && code < 0x80 && std::isalnum(letter) != 0) {
      if (std::string_view("dDwWsS").find(letter) != std::string_view::npos)
        return shorthand(letter, is_negated);
      const size_t control = std::string_view("tnvfr").find(letter);
      require(control != std::string_view::npos || letter == 'x' || letter == 'u', "\\", letter,
              " cannot be enforced");
      code = control != std::string_view::npos ? '\t' + control : read_hexadecimal(letter == 'x' ? 2 : 4);
    }
    return {{code, code}};
  }

  char32_t read_hexadecimal(size_t digits) {
    uint32_t code = 0;
    const std::string_view text = rest_.substr(0, digits);
    require(std::from_chars(text.begin(), text.end(), code, 16).ptr == text.end() && text.size() == digits,
            "\\x needs two hexadecimal digits, and \\u four");
    rest_.remove_prefix(digits);
    return code;
  }

  void read_count(Term& term) {
    if (take("?")) {
      term.least = 0;
    } else if (rest_.starts_with("*") || rest_.starts_with("+")) {
      term.least = rest_[0] == '+' ? 1 : 0;
      term.most.reset();
      rest_.remove_prefix(1);
    } else if (!read_braces(term)) {
      return;
    }
    take("?");  // A lazy repetition matches the same texts.
  }

  // A brace that no digit or comma follows is an ordinary character.
  bool read_braces(Term& term) {
    if (!rest_.starts_with("{") || rest_.substr(1, 1).find_first_of(",0123456789") != 0) return false;
    const size_t end = rest_.find('}');
    const std::string_view counts = rest_.substr(1, end - 1);
    const size_t comma = counts.find(',');
    const std::string_view upper = counts.substr(comma + 1);  // All of it, if there is no comma.
    const std::optional<int64_t> least = parse_number<int64_t>(counts.substr(0, comma));
    term.most = parse_number<int64_t>(upper);
    require(end != std::string_view::npos && least && *least < kLargestCount &&
                (upper.empty() || term.most >= least),
            "it has a malformed count; write {2}, {2,} or {2,5}");
    term.least = *least;
    rest_.remove_prefix(end + 1);
    return true;
  }

  std::string_view rest_;
};

}  // namespace

CharacterSet complement(const CharacterSet& set) {
  CharacterSet gaps;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) gaps.push_back({next, first - 1});
    next = last + 1;
  }
  if (next <= kLastCodePoint) gaps.push_back({next, kLastCodePoint});
  return gaps;
}

CharacterSet without(const CharacterSet& set, const CharacterSet& removed) {
  return complement(united(complement(set), removed));
}

std::vector<Branch> parse_pattern(std::string_view pattern) { return PatternParser(pattern).parse(); }

}  // namespace shoal::grammar
