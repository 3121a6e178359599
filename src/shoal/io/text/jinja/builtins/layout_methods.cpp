// The string methods that pad and format.

#include <algorithm>

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/format.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

// The padding that the subject needs to reach the width in the first argument.
size_t spare_width(Call& call) {
  call.budget.scan(call.subject.extent());
  const auto size = static_cast<int64_t>(count_characters(call.subject.as_string()));
  return std::max(call[0].as_integer(), size) - size;
}

template <char Align>
Value justify(Call& call) {
  const std::string_view fill = call.text_or(1, " ");
  require(count_characters(fill) == 1, "the fill must be one character");
  const size_t spare = spare_width(call);
  // Python puts an odd fill character in front only if the width is odd too.
  const size_t half = spare / 2 + (spare & static_cast<size_t>(call[0].as_integer()) & 1);
  const size_t before = Align == '<' ? 0 : (Align == '>' ? spare : half);
  return call.result(padded(call.subject.as_string(), before, spare - before, fill, call.budget));
}

Value zfill(Call& call) {
  const std::string_view text = call.subject.as_string();
  const size_t sign_size = text.starts_with('-') || text.starts_with('+') ? 1 : 0;
  return call.result(std::string(text.substr(0, sign_size)) +
                     padded(text.substr(sign_size), spare_width(call), 0, "0", call.budget));
}

Value expandtabs(Call& call) {
  const size_t tab_size = std::max<int64_t>(call.integer_or(0, 8), 0);
  std::string text;
  size_t column = 0;
  for (std::string_view rest = call.characters(); !rest.empty(); require_text_fits(text.size())) {
    const std::string_view character = take_character(rest);
    if (character != "\t") {
      text += character;
      column = character == "\n" || character == "\r" ? 0 : column + 1;
    } else if (tab_size > 0) {
      text += padded("", tab_size - column % tab_size, 0, " ", call.budget);
      column = 0;
    }
  }
  return call.result(text);
}

Value format_method(Call& call) {
  return format_braces(call.subject, call.rest.positional, call.rest.named, call.budget);
}

Value format_map(Call& call) { return format_braces(call.subject, {}, call[0].as_entries(), call.budget); }

constexpr Builtin kLayoutMethods[] = {
    {"center", justify<'^'>, {"width", "fillchar"}, 1},
    {"expandtabs", expandtabs, {"tabsize"}},
    {"format", format_method, {}, 0, true},
    {"format_map", format_map, {"mapping"}, 1},
    {"ljust", justify<'<'>, {"width", "fillchar"}, 1},
    {"rjust", justify<'>'>, {"width", "fillchar"}, 1},
    {"zfill", zfill, {"width"}, 1},
};

}  // namespace

Table layout_methods() { return kLayoutMethods; }

}  // namespace shoal::text::jinja
