// The methods that look for one string in another. Each takes a start and an end after what it looks for.

#include <algorithm>

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

// The part of the subject to search. Empty if it would start after its end, where not even "" is found.
std::optional<std::string_view> window_of(Call& call) {
  const std::string_view text = call.subject.as_string();
  if (!call.has(1) && !call.has(2)) return text;
  call.budget.scan(3 * text.size());
  const auto size = static_cast<int64_t>(count_characters(text));
  const auto resolve = [&](int64_t index) { return index < 0 ? std::max<int64_t>(index + size, 0) : index; };
  const int64_t start = resolve(call.integer_or(1, 0));
  const int64_t end = std::min(resolve(call.integer_or(2, size)), size);
  if (start > end) return std::nullopt;
  return first_characters(text, end).substr(first_characters(text, start).size());
}

template <bool AtStart>
Value has_affix(Call& call) {
  const std::optional<std::string_view> window = window_of(call);
  const auto is_there = [&](const Value& affix) {
    call.budget.scan(affix.extent());
    const std::string& text = affix.as_string();
    return window && (AtStart ? window->starts_with(text) : window->ends_with(text));
  };
  return call[0].sequence() ? std::ranges::any_of(iterate(call[0], call.budget), is_there)
                            : is_there(call[0]);
}

// Searching the reversed bytes takes linear time, which std::string_view::rfind does not.
size_t find_last_text(std::string_view text, std::string_view wanted) {
  const size_t at =
      find_text(std::string(text.rbegin(), text.rend()), std::string(wanted.rbegin(), wanted.rend()));
  return at == text.npos ? at : text.size() - at - wanted.size();
}

template <bool FromRight, bool MustFind>
Value position_of(Call& call) {
  const std::optional<std::string_view> window = window_of(call);
  const std::string& wanted = call[0].as_string();
  call.budget.scan(2 * call.subject.extent() + wanted.size());
  const size_t at =
      !window ? wanted.npos : (FromRight ? find_last_text(*window, wanted) : find_text(*window, wanted));
  if (at != wanted.npos)
    return static_cast<int64_t>(count_characters({call.subject.as_string().data(), window->data() + at}));
  require(!MustFind, "'index' does not find the text");
  return int64_t{-1};
}

Value count_text(Call& call) {
  const std::optional<std::string_view> window = window_of(call);
  const std::string& wanted = call[0].as_string();
  if (!window) return int64_t{0};
  call.budget.scan(window->size());
  if (wanted.empty()) return static_cast<int64_t>(count_characters(*window) + 1);
  int64_t count = 0;
  for (size_t at = find_text(*window, wanted); at != wanted.npos;
       at = find_text(*window, wanted, at + wanted.size())) {
    call.budget.spend(1);
    ++count;
  }
  return count;
}

constexpr Builtin kSearchingMethods[] = {
    {"count", count_text, {"sub", "start", "end"}, 1},
    {"endswith", has_affix<false>, {"suffix", "start", "end"}, 1},
    {"find", position_of<false, false>, {"sub", "start", "end"}, 1},
    {"index", position_of<false, true>, {"sub", "start", "end"}, 1},
    {"rfind", position_of<true, false>, {"sub", "start", "end"}, 1},
    {"rindex", position_of<true, true>, {"sub", "start", "end"}, 1},
    {"startswith", has_affix<true>, {"prefix", "start", "end"}, 1},
};

}  // namespace

Table searching_methods() { return kSearchingMethods; }

}  // namespace shoal::text::jinja
