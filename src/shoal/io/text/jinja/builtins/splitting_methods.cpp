// The methods that trim, split and join strings.

#include <algorithm>

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

// A count that is absent or negative sets no limit.
size_t limit_from(const Call& call, size_t parameter) {
  return call.integer_or(parameter, -1) < 0 ? SIZE_MAX : call[parameter].as_integer();
}

// If the subject is markup, text that is inserted into it must be escaped.
Value insertable(const Value& text, Call& call) {
  return call.subject.is_markup() ? escape(text, call.budget) : text;
}

// Like take_while, from either end.
template <bool FromRight, typename Test>
std::string_view take_from_end(std::string_view& text, const Test& passes) {
  if (!FromRight) return take_while(text, passes);
  const std::string_view whole = text;
  while (!text.empty() && passes(last_character(text))) text.remove_suffix(last_character(text).size());
  return whole.substr(text.size());
}

template <bool Left, bool Right>
Value strip(Call& call) {
  const auto strips = [&](std::string_view character) {
    call.budget.spend(1);
    if (!call.has(0)) return is_space(character);
    call.budget.scan(call[0].extent());
    return find_text(call[0].as_string(), character) != std::string::npos;
  };
  std::string_view text = call.subject.as_string();
  if (Left) take_from_end<false>(text, strips);
  if (Right) take_from_end<true>(text, strips);
  return text.size() == call.subject.extent() ? call.subject : call.result(text);
}

template <bool AtStart>
Value remove_affix(Call& call) {
  const std::string_view text = call.subject.as_string();
  const std::string& affix = call[0].as_string();
  call.budget.scan(affix.size());
  if (!(AtStart ? text.starts_with(affix) : text.ends_with(affix))) return call.subject;
  return call.result(text.substr(AtStart ? affix.size() : 0, text.size() - affix.size()));
}

// The parts come in the order in which they are found.
template <bool FromRight>
Items split_at_spaces(size_t limit, Call& call) {
  std::string_view text = call.subject.as_string();
  call.budget.spend(text.size() / 4);
  Items parts;
  for (take_from_end<FromRight>(text, is_space); !text.empty(); take_from_end<FromRight>(text, is_space)) {
    const auto is_in_part = [&](std::string_view next) { return parts.size() >= limit || !is_space(next); };
    parts.push_back(call.result(take_from_end<FromRight>(text, is_in_part)));
  }
  return parts;
}

// A search from the right is one from the left through the reversed bytes.
template <bool FromRight>
Items split_at_separator(size_t limit, Call& call) {
  const auto oriented = [](std::string_view text) {
    return FromRight ? std::string(text.rbegin(), text.rend()) : std::string(text);
  };
  call.budget.scan(call.subject.extent() + call[0].extent());
  const std::string whole = oriented(call.subject.as_string());
  const std::string separator = oriented(call[0].as_string());
  require(!separator.empty(), "cannot split at an empty separator");
  Items parts;
  for (std::string_view rest = whole;;) {
    const size_t at = parts.size() < limit ? find_text(rest, separator) : rest.npos;
    parts.push_back(call.result(oriented(rest.substr(0, at))));
    if (at == rest.npos) return parts;
    rest.remove_prefix(at + separator.size());
  }
}

template <bool FromRight>
Value split(Call& call) {
  Items parts =
      (call.has(0) ? split_at_separator<FromRight> : split_at_spaces<FromRight>)(limit_from(call, 1), call);
  if (FromRight) std::ranges::reverse(parts);
  return parts;
}

template <bool FromRight>
Value partition(Call& call) {
  Items parts = split_at_separator<FromRight>(1, call);
  if (parts.size() == 2) parts.insert(parts.begin() + 1, call.result(call[0].as_string()));
  parts.resize(3, call.result(""));
  if (FromRight) std::ranges::reverse(parts);
  return {std::move(parts), Flavor::Tuple};
}

Value splitlines(Call& call) {
  Items lines;
  for (std::string_view rest = call.characters(); !rest.empty();)
    lines.push_back(call.result(take_line(rest, call.flag(0))));
  return lines;
}

Value replace(Call& call) {
  call.budget.scan(call.subject.extent());
  std::string_view text = call.subject.as_string();
  const std::string& old = call[0].as_string();
  const Value replacement = insertable(call[1], call);
  const std::string& inserted = replacement.as_string();
  std::string replaced;
  for (size_t done = 0, limit = limit_from(call, 2); done < limit; ++done) {
    // An empty pattern matches before each character and at the end.
    const size_t from = old.empty() && done > 0 ? std::max<size_t>(first_character(text).size(), 1) : 0;
    const size_t at = find_text(text, old, from);
    if (at == std::string::npos) break;
    replaced.append(text.substr(0, at)).append(inserted);
    text.remove_prefix(at + old.size());
    require_text_fits(replaced.size());
    call.budget.spend(1);
  }
  return call.result(replaced.append(text));
}

Value join_method(Call& call) {
  const Items parts = iterate(call[0], call.budget);
  std::string text;
  for (const Value& part : parts) {
    if (&part != parts.data()) text += call.subject.as_string();
    text += insertable(part, call).as_string();
    require_text_fits(text.size());
  }
  return call.result(text);
}

constexpr Builtin kSplittingMethods[] = {
    {"join", join_method, {"iterable"}, 1},
    {"lstrip", strip<true, false>, {"chars"}},
    {"partition", partition<false>, {"sep"}, 1},
    {"removeprefix", remove_affix<true>, {"prefix"}, 1},
    {"removesuffix", remove_affix<false>, {"suffix"}, 1},
    {"replace", replace, {"old", "new", "count"}, 2},
    {"rpartition", partition<true>, {"sep"}, 1},
    {"rsplit", split<true>, {"sep", "maxsplit"}},
    {"rstrip", strip<false, true>, {"chars"}},
    {"split", split<false>, {"sep", "maxsplit"}},
    {"splitlines", splitlines, {"keepends"}},
    {"strip", strip<true, true>, {"chars"}},
};

}  // namespace

Table splitting_methods() { return kSplittingMethods; }

}  // namespace shoal::text::jinja
