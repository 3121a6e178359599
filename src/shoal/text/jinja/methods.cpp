// The methods of Python's strings and mappings.

#include <algorithm>

#include "shoal/text/jinja/builtins.h"
#include "shoal/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

std::string_view read_subject(Call& call) {
  call.budget.scan(call.subject.extent());
  return call.subject.as_string();
}

// A count that is absent or negative sets no limit.
size_t limit_from(const Call& call, size_t parameter) {
  return call.has(parameter) && call[parameter].as_integer() >= 0 ? call[parameter].as_integer() : SIZE_MAX;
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
  while (Left && !text.empty() && strips(first_character(text))) {
    text.remove_prefix(first_character(text).size());
  }
  while (Right && !text.empty() && strips(last_character(text))) {
    text.remove_suffix(last_character(text).size());
  }
  return text.size() == call.subject.extent() ? call.subject : paid(text, call.budget);
}

template <bool AtStart>
Value has_affix(Call& call) {
  const std::string& text = call.subject.as_string();
  const auto matches = [&](const Value& affix) {
    call.budget.scan(affix.extent());
    return AtStart ? text.starts_with(affix.as_string()) : text.ends_with(affix.as_string());
  };
  return call[0].sequence() ? std::ranges::any_of(iterate(call[0], call.budget), matches) : matches(call[0]);
}

Items split_at_spaces(std::string_view text, size_t limit, Budget& budget) {
  budget.spend(text.size() / 4);
  Items parts;
  for (text = trim_left(text); !text.empty(); text = trim_left(text)) {
    size_t size = parts.size() < limit ? 0 : text.size();
    while (size < text.size() && !is_space(first_character(text.substr(size)))) {
      size += first_character(text.substr(size)).size();
    }
    parts.push_back(paid(text.substr(0, size), budget));
    text.remove_prefix(size);
  }
  return parts;
}

Value split(Call& call) {
  std::string_view text = read_subject(call);
  const size_t limit = limit_from(call, 1);
  if (!call.has(0)) return split_at_spaces(text, limit, call.budget);
  const std::string& separator = call[0].as_string();
  require(!separator.empty(), "cannot split at an empty separator");
  Items parts;
  for (size_t at = find_text(text, separator); at != std::string::npos && parts.size() < limit;
       at = find_text(text, separator)) {
    parts.push_back(paid(text.substr(0, at), call.budget));
    text.remove_prefix(at + separator.size());
  }
  parts.push_back(paid(text, call.budget));
  return parts;
}

Value replace(Call& call) {
  std::string_view text = read_subject(call);
  const std::string& old = call[0].as_string();
  std::string replaced;
  for (size_t done = 0, limit = limit_from(call, 2); done < limit; ++done) {
    // An empty pattern matches before each character and at the end.
    const size_t from = old.empty() && done > 0 ? std::max<size_t>(first_character(text).size(), 1) : 0;
    const size_t at = find_text(text, old, from);
    if (at == std::string::npos) break;
    replaced.append(text.substr(0, at)).append(call[1].as_string());
    text.remove_prefix(at + old.size());
    require_text_fits(replaced.size());
    call.budget.spend(1);
  }
  return paid(std::move(replaced.append(text)), call.budget);
}

Value join(Call& call) {
  const std::string& separator = call.subject.as_string();
  const Items parts = iterate(call[0], call.budget);
  std::string text;
  for (const Value& part : parts) {
    if (&part != parts.data()) text += separator;
    text += part.as_string();
    require_text_fits(text.size());
  }
  return paid(std::move(text), call.budget);
}

// Raises the first `num_upper` bytes and lowers the rest.
Value recase(Call& call, size_t num_upper) {
  const std::string_view text = call.subject.as_string();
  call.budget.spend(text.size());
  return upper_case(text.substr(0, num_upper)) + lower_case(text.substr(num_upper));
}

const Entries& entries_of(const Call& call) {
  if (!call.subject.mapping()) reject("expected a mapping but got ", call.subject.describe());
  return call.subject.mapping()->entries;
}

Value get(Call& call) {
  const Value* found = find_entry(entries_of(call), call[0], call.budget);
  return found ? *found : call.bound[1].value_or(Value::None{});
}

template <bool Keys, bool Values>
Value view(Call& call) {
  Items items;
  for (const auto& [key, value] : entries_of(call)) {
    items.push_back(Keys && Values ? paid({Items{key, value}, Flavor::Tuple}, call.budget)
                                   : (Keys ? key : value));
  }
  return paid({std::move(items), Flavor::View}, call.budget);
}

constexpr Builtin kStringMethods[] = {
    {"capitalize", [](Call& call) { return recase(call, first_character(call.subject.as_string()).size()); }},
    {"endswith", has_affix<false>, {"suffix"}, 1},
    {"join", join, {"iterable"}, 1},
    {"lower", [](Call& call) { return recase(call, 0); }},
    {"lstrip", strip<true, false>, {"chars"}},
    {"replace", replace, {"old", "new", "count"}, 2},
    {"rstrip", strip<false, true>, {"chars"}},
    {"split", split, {"sep", "maxsplit"}},
    {"startswith", has_affix<true>, {"prefix"}, 1},
    {"strip", strip<true, true>, {"chars"}},
    {"upper", [](Call& call) { return recase(call, call.subject.extent()); }},
};

constexpr Builtin kMappingMethods[] = {
    {"get", get, {"key", "default"}, 1},
    {"items", view<true, true>},
    {"keys", view<true, false>},
    {"values", view<false, true>},
};

}  // namespace

const Builtin* find_method(std::string_view name) {
  const Builtin* method = find_builtin(kStringMethods, name);
  return method ? method : find_builtin(kMappingMethods, name);
}

bool has_method(const Value& object, std::string_view name) {
  if (object.mapping()) return find_builtin(kMappingMethods, name) != nullptr;
  return object.string() && find_builtin(kStringMethods, name);
}

}  // namespace shoal::text::jinja
