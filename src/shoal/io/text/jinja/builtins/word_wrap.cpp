// The filter that breaks lines where Python's textwrap does.

#include <unicode/uchar.h>

#include <algorithm>

#include "shoal/core/encoding.h"
#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

using Codes = std::u32string_view;

bool is_one_of(char32_t code, Codes codes) { return codes.find(code) != codes.npos; }
bool is_gap(char32_t code) { return is_one_of(code, U" \t\n\r\v\f"); }

// The size of the chunk at `begin`. Lines break between chunks, which are gaps, dashes and parts of words.
size_t chunk_size(Codes line, size_t begin, bool breaks_at_hyphens) {
  // An index before the start wraps around to a huge value, and so also reads as a space.
  const auto code_at = [&](size_t at) { return at < line.size() ? line[at] : U' '; };
  const auto is_word = [&](size_t at) { return is_in_word(static_cast<int>(code_at(at))); };
  const auto is_letter = [&](size_t at) { return is_word(at) && !u_isdigit(static_cast<int>(code_at(at))); };
  const auto ends_syllable = [&](size_t at) {
    return code_at(at) == '-' && is_letter(at - 1) && is_letter(at - (code_at(at - 2) == '-' ? 3 : 2)) &&
           is_letter(at + 1) && is_letter(at + (code_at(at + 2) == '-' ? 3 : 2));
  };
  // A dash is two or more hyphens between words.
  const auto dash_size = [&](size_t at) -> size_t {
    if (!is_word(at - 1) && !is_one_of(code_at(at - 1), U"!\"'&.,?")) return 0;
    const size_t end = line.find_first_not_of('-', at);
    return end - at >= 2 && is_word(end) ? end - at : 0;
  };
  if (breaks_at_hyphens && dash_size(begin) > 0) return dash_size(begin);
  size_t end = begin + 1;
  for (; end < line.size() && is_gap(line[end]) == is_gap(line[begin]); ++end) {
    if (breaks_at_hyphens && ends_syllable(end)) return end + 1 - begin;
    if (breaks_at_hyphens && dash_size(end) > 0) break;
  }
  return end - begin;
}

std::string utf8_of(Codes codes) {
  std::string text;
  for (const char32_t code : codes) append_utf8(text, code);
  return text;
}

struct Wrapper {
  size_t width;
  bool breaks_long_words;
  bool breaks_at_hyphens;
  Budget& budget;

  // Adds the paragraph's lines to `lines`. There is at least one.
  void wrap(Codes paragraph, Items& lines) const {
    const size_t num_earlier = lines.size();
    size_t at = 0;
    size_t chunk_end = 0;
    // What is left of the chunk at `at`. It is empty at the end.
    const auto chunk = [&] {
      if (at == chunk_end && at < paragraph.size()) chunk_end += chunk_size(paragraph, at, breaks_at_hyphens);
      return paragraph.substr(at, chunk_end - at);
    };
    while (!chunk().empty()) {
      if (lines.size() > num_earlier && is_blank(chunk())) at = chunk_end;
      const size_t begin = at;
      size_t last = at;  // Where the line's last chunk starts.
      while (!chunk().empty() && chunk_end - begin <= width) last = std::exchange(at, chunk_end);
      if (chunk().size() > width && (breaks_long_words || at == begin)) {
        last = std::exchange(at, at + first_part_size(chunk(), width - (at - begin)));
      }
      const size_t end = is_blank(paragraph.substr(last, at - last)) ? last : at;
      if (end > begin) lines.push_back(paid(utf8_of(paragraph.substr(begin, end - begin)), budget));
    }
    if (lines.size() == num_earlier) lines.push_back(paid("", budget));
  }

  // Charges the budget, since the rest of a long word is tested again for each line that it fills.
  bool is_blank(Codes chunk) const {
    return std::ranges::all_of(chunk, [&](char32_t code) {
      budget.spend(1);
      return is_space(utf8_of({&code, 1}));
    });
  }

  size_t first_part_size(Codes word, size_t room) const {
    if (!breaks_long_words) return word.size();
    const size_t hyphen = word.substr(0, room).rfind('-');
    const bool is_usable = breaks_at_hyphens && hyphen != word.npos &&
                           word.substr(0, hyphen).find_first_not_of('-') != word.npos;
    return is_usable ? hyphen + 1 : room;
  }
};

}  // namespace

Value word_wrap(Call& call) {
  const int64_t width = call.integer_or(0, 79);
  require(width > 0, "'wordwrap' needs a positive width");
  const Wrapper wrapper{static_cast<size_t>(width), call.flag(1, true), call.flag(3, true), call.budget};
  Items lines;
  for (std::string_view rest = call.characters(); !rest.empty();) {
    std::u32string paragraph;
    for (std::string_view line = take_line(rest); !line.empty();) {
      paragraph += static_cast<char32_t>(code_point_of(take_character(line)));
    }
    wrapper.wrap(paragraph, lines);
  }
  return invoke_string_method("join", call.has(2) ? call[2] : "\n", {Value(std::move(lines))}, call.runtime);
}

}  // namespace shoal::text::jinja
