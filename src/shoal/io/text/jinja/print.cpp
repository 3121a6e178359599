#include "shoal/io/text/jinja/print.h"

#include <charconv>
#include <cmath>

#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

// The shortest digits that read back the same, laid out as Python does.
std::string shortest_digits(double real) {
  if (std::isnan(real)) return "nan";
  const double size = std::abs(real);
  const bool plain = size == 0 || (size >= 1e-4 && size < 1e16);
  char digits[40];
  const auto format = plain ? std::chars_format::fixed : std::chars_format::scientific;
  std::string text(digits, std::to_chars(std::begin(digits), std::end(digits), real, format).ptr);
  if (plain && text.find('.') == std::string::npos) text += ".0";
  return text;
}

void append_escape(std::string& out, char letter, int code, int num_digits) {
  out += {'\\', letter};
  for (int digit = num_digits - 1; digit >= 0; --digit) out += "0123456789abcdef"[(code >> (4 * digit)) & 15];
}

void append_python_escape(std::string& out, int code) {
  const int width = code <= 0xFF ? 0 : (code <= 0xFFFF ? 1 : 2);
  append_escape(out, "xuU"[width], code, 2 << width);
}

// Writes a backslash and the matching letter if the character is one of `specials`.
bool append_short_escape(std::string& out, char character, std::string_view specials,
                         std::string_view letters) {
  const size_t at = specials.find(character);
  if (at != std::string_view::npos) out += {'\\', letters[at]};
  return at != std::string_view::npos;
}

void quote_as_python(std::string_view text, std::string& out) {
  const bool only_single = text.find('\'') != text.npos && text.find('"') == text.npos;
  const char quote = only_single ? '"' : '\'';
  out += quote;
  while (!text.empty()) {
    const std::string_view character = take_character(text);
    if (append_short_escape(out, character[0], "\\\n\r\t", "\\nrt")) continue;
    if (character[0] == quote) out += '\\';
    const int code = code_point_of(character);
    if (is_printable(code)) {
      out += character;
    } else {
      append_python_escape(out, code);
    }
  }
  out += quote;
}

void quote_as_json(std::string_view text, bool ensure_ascii, std::string& out) {
  out += '"';
  for (size_t at = 0; at < text.size();) {
    const auto byte = static_cast<unsigned char>(text[at]);
    if (byte >= ' ' && byte != '"' && byte != '\\' && (byte < 0x7F || !ensure_ascii)) {
      out += text[at++];
      continue;
    }
    const std::string_view character = first_character(text.substr(at));
    at += character.size();
    if (append_short_escape(out, character[0], "\"\\\n\r\t\b\f", "\"\\nrtbf")) continue;
    const int code = code_point_of(character);
    if (code > 0xFFFF) append_escape(out, 'u', 0xD800 + ((code - 0x10000) >> 10), 4);
    append_escape(out, 'u', code > 0xFFFF ? 0xDC00 + (code & 0x3FF) : code, 4);
  }
  out += '"';
}

// Python's repr(value).
void represent(const Value& value, std::string& out, Budget& budget) {
  budget.spend(1);
  require_text_fits(out.size());
  const Sequence* sequence = value.sequence();
  const char* separator = "";
  if (value.string()) {
    budget.spend(value.extent() / 4);
    if (value.is_markup()) out += "Markup(";
    quote_as_python(*value.string(), out);
    if (value.is_markup()) out += ')';
  } else if (value.is_list_or_tuple()) {
    const bool is_list = sequence->flavor == Flavor::List;
    out += is_list ? '[' : '(';
    for (const Value& item : sequence->items) represent(item, out += std::exchange(separator, ", "), budget);
    out += is_list ? "]" : (value.extent() == 1 ? ",)" : ")");
  } else if (sequence && sequence->flavor >= Flavor::Keys && sequence->flavor <= Flavor::Pairs) {
    constexpr const char* kViews[] = {"dict_keys(", "dict_values(", "dict_items("};
    out += kViews[static_cast<int>(sequence->flavor) - static_cast<int>(Flavor::Keys)];
    represent(iterate(value, budget), out, budget);
    out += ')';
  } else if (value.mapping()) {
    out += '{';
    for (const auto& [key, item] : value.mapping()->entries) {
      represent(key, out += std::exchange(separator, ", "), budget);
      represent(item, out += ": ", budget);
    }
    out += '}';
  } else if (value.is<bool>()) {
    out += value.truthy() ? "True" : "False";
  } else if (const auto* integer = value.get<Value::LongInteger>()) {
    budget.scan(value.extent());
    out += *integer->digits;
  } else if (value.is_number()) {
    out += value.is<double>() ? shortest_digits(value.as_real()) : std::to_string(value.as_integer());
  } else if (value.is<Value::None>() || value.is<Value::Undefined>()) {
    out += value.is<Value::None>() ? "None" : "Undefined";
  } else {
    unsupported("printing ", value.describe());
  }
}

struct JsonWriter {
  const JsonStyle& style;
  Budget& budget;
  std::string out;
  size_t level = 0;

  void write(const Value& value) {
    budget.spend(1);
    const Sequence* sequence = value.sequence();
    if (value.string()) {
      quote_as_json(*value.string(), style.ensure_ascii, out);
    } else if (value.mapping()) {
      write_mapping(value.mapping()->entries);
    } else if (value.is_list_or_tuple()) {
      write_each('[', sequence->items, ']', [&](const Value& item) { write(item); });
    } else {
      out += scalar(value);
    }
  }

  std::string scalar(const Value& value) {
    if (value.is<Value::None>()) return "null";
    if (value.is<bool>()) return value.truthy() ? "true" : "false";
    if (value.is<Value::LongInteger>()) return to_text(value, budget);
    if (!value.is_number()) reject("cannot write ", value.describe(), " as JSON");
    if (std::isnan(value.as_real())) return "NaN";
    if (std::isinf(value.as_real())) return value.as_real() > 0 ? "Infinity" : "-Infinity";
    return to_text(value, budget);
  }

  void write_mapping(const Entries& entries) {
    const Entries sorted = style.sort_keys ? sorted_by_key(entries, /*reverse=*/false, budget) : Entries{};
    write_each('{', style.sort_keys ? sorted : entries, '}', [&](const auto& entry) {
      write(entry.first.string() ? entry.first : Value(scalar(entry.first)));
      out += style.key_separator;
      write(entry.second);
    });
  }

  template <typename Members, typename Write>
  void write_each(char open, const Members& members, char close, const Write& write_member) {
    out += open;
    ++level;
    for (const auto& member : members) {
      if (&member != members.data()) out += style.item_separator;
      break_line();
      write_member(member);
      require_text_fits(out.size());
    }
    --level;
    if (!members.empty()) break_line();
    out += close;
  }

  void break_line() {
    if (!style.indent) return;
    require_text_fits(out.size() + level * style.indent->size());
    budget.scan(level);
    out += '\n';
    for (size_t done = 0; done < level; ++done) out += *style.indent;
  }
};

}  // namespace

void print(const Value& value, std::string& out, Budget& budget) {
  if (value.string()) {
    budget.scan(value.extent());
    out += *value.string();
  } else if (!value.is<Value::Undefined>()) {
    represent(value, out, budget);
  }
  require_text_fits(out.size());
}

std::string to_text(const Value& value, Budget& budget) {
  std::string text;
  print(value, text, budget);
  return text;
}

std::string to_literal(const Value& value, Budget& budget) {
  std::string text;
  represent(value, text, budget);
  return text;
}

std::string to_ascii_literal(const Value& value, Budget& budget) {
  const std::string literal = to_literal(value, budget);
  std::string text;
  for (std::string_view rest = literal; !rest.empty();) {
    const std::string_view character = take_character(rest);
    if (character.size() == 1) {
      text += character;
    } else {
      append_python_escape(text, code_point_of(character));
    }
  }
  return text;
}

Value stringify(const Value& value, Budget& budget) {
  return value.string() ? value : paid(to_text(value, budget), budget);
}

Value escape(const Value& value, Budget& budget) {
  if (value.is_markup()) return value;
  constexpr std::string_view kSpecials = "&<>'\"";
  constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  const std::string plain = to_text(value, budget);
  budget.spend(plain.size() / 4);
  std::string text;
  for (const char& byte : plain) {
    const size_t at = kSpecials.find(byte);
    text += at == std::string_view::npos ? std::string_view(&byte, 1) : kEntities[at];
    require_text_fits(text.size());
  }
  return paid(Value::markup(std::move(text)), budget);
}

std::string to_json(const Value& value, const JsonStyle& style, Budget& budget) {
  JsonWriter writer{style, budget};
  writer.write(value);
  return std::move(writer.out);
}

}  // namespace shoal::text::jinja
