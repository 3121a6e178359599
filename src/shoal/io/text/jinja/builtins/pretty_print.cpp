// The filter that lays out a value as Python's pprint does.

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

Value with_sorted_keys(const Value& value, Budget& budget) {
  if (value.mapping()) {
    Entries entries = sorted_by_key(value.mapping()->entries, /*reverse=*/false, budget);
    for (auto& entry : entries) entry.second = with_sorted_keys(entry.second, budget);
    return paid(std::move(entries), budget);
  }
  if (!value.is_list_or_tuple()) return value;
  Items items = iterate(value, budget);
  for (Value& item : items) item = with_sorted_keys(item, budget);
  return paid({std::move(items), value.sequence()->flavor}, budget);
}

// `column` is where a value starts, and `trailing` counts the characters that will follow it on its last
// line.
struct PrettyPrinter {
  Budget& budget;
  std::string out;

  bool fits(const Value& value, size_t taken) {
    constexpr size_t kWidth = 80;
    return count_characters(to_literal(value, budget)) + taken <= kWidth;
  }

  void break_line(size_t column) {
    require_text_fits(out.size() + column);
    out.append(1, '\n').append(column, ' ');
  }

  void write(const Value& value, size_t column, size_t trailing) {
    const bool is_plain_text = value.string() && !value.is_markup();
    const bool can_break =
        (is_plain_text || value.mapping() || value.is_list_or_tuple()) && value.extent() > 0;
    if (!can_break || fits(value, column + trailing)) {
      out += to_literal(value, budget);
    } else if (is_plain_text) {
      write_pieces(*value.string(), column, trailing);
    } else {
      write_members(value, column + 1, trailing);
    }
  }

  void write_members(const Value& value, size_t column, size_t trailing) {
    const size_t size = value.extent();
    const std::string_view brackets =
        value.mapping() ? "{}" : (value.has_flavor(Flavor::List) ? "[]" : (size == 1 ? "(,)" : "()"));
    out += brackets[0];
    for (size_t index = 0; index < size; ++index) {
      const bool is_last = index + 1 == size;
      const std::string label =
          value.mapping() ? to_literal(value.mapping()->entries[index].first, budget) + ": " : "";
      out += label;
      write(value.mapping() ? value.mapping()->entries[index].second : value.sequence()->items[index],
            column + count_characters(label), is_last ? trailing + brackets.size() - 1 : 1);
      out += is_last ? brackets.substr(1) : ",";
      if (!is_last) break_line(column);
    }
  }

  // A string is cut after each line break, and after spaces, into literals that Python would join again.
  void write_pieces(std::string_view rest, size_t column, size_t trailing) {
    const size_t num_parentheses = column == 0 ? 1 : 0;
    column += num_parentheses;
    Items pieces;
    while (!rest.empty()) {
      std::string piece;
      for (std::string_view line = take_line(rest, /*keep_end=*/true); !line.empty();) {
        std::string word(take_while(line, [](std::string_view next) { return !is_space(next); }));
        word += take_while(line, is_space);
        const size_t taken = column + (rest.empty() && line.empty() ? trailing + num_parentheses : 0);
        if (!piece.empty() && !fits(piece + word, taken))
          pieces.push_back(paid(std::exchange(piece, ""), budget));
        piece += word;
      }
      pieces.push_back(paid(std::move(piece), budget));
    }
    out.append(pieces.size() > 1 ? num_parentheses : 0, '(');
    for (const Value& piece : pieces) {
      if (&piece != pieces.data()) break_line(column);
      out += to_literal(piece, budget);
    }
    out.append(pieces.size() > 1 ? num_parentheses : 0, ')');
  }
};

}  // namespace

Value pretty_print(Call& call) {
  PrettyPrinter printer{call.budget};
  printer.write(with_sorted_keys(call.subject, call.budget), 0, 0);
  return paid(std::move(printer.out), call.budget);
}

}  // namespace shoal::text::jinja
