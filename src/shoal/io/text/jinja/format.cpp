#include "shoal/io/text/jinja/format.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "shoal/core/encoding.h"
#include "shoal/io/text/jinja/numbers.h"
#include "shoal/io/text/jinja/operators.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

constexpr size_t kFieldSteps = 4;

// Removes the first byte if it is one of `letters`, and returns it. Otherwise 0.
char take_one_of(std::string_view& text, std::string_view letters) {
  if (text.empty() || letters.find(text[0]) == letters.npos) return 0;
  return std::exchange(text, text.substr(1))[0];
}

std::string_view take_until(std::string_view& text, std::string_view stops) {
  const std::string_view taken = text.substr(0, text.find_first_of(stops));
  text.remove_prefix(taken.size());
  return taken;
}

// Removes the text through the bracket that closes one just taken, and returns what is between them.
std::string_view take_bracketed(std::string_view& text, char opener, char closer) {
  for (size_t at = 0, depth = 1; at < text.size(); ++at) {
    if (text[at] == opener) ++depth;
    if (text[at] == closer && --depth == 0) return std::exchange(text, text.substr(at + 1)).substr(0, at);
  }
  reject("a '", opener, "' in the format is never closed");
}

size_t take_count(std::string_view& text) {
  size_t count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  require(error != std::errc::result_out_of_range, "a number in the format is too large");
  text.remove_prefix(end - text.begin());
  return count;
}

// Python's str, repr or ascii, by its first letter.
std::string converted(const Value& value, char conversion, Budget& budget) {
  if (conversion == 's') return to_text(value, budget);
  return conversion == 'r' ? to_literal(value, budget) : to_ascii_literal(value, budget);
}

const Value& named_argument(const Entries& named, const Value& name, Budget& budget) {
  const Value* found = find_entry(named, name, budget);
  require(found != nullptr, "the format needs the argument '", name.as_string(), "'");
  return *found;
}

const Value& positional_argument(const Items& positional, size_t index) {
  require(index < positional.size(), "the format has more fields than arguments");
  return positional[index];
}

struct PercentFormatter {
  const Value& pattern;
  const Value& arguments;
  Budget& budget;
  std::string_view rest = pattern.as_string();
  const Items positional =
      arguments.has_flavor(Flavor::Tuple) ? iterate(arguments, budget) : Items{arguments};
  size_t num_used = 0;

  Value run() {
    budget.spend(rest.size() / 4);
    std::string text(take_until(rest, "%"));
    while (take_one_of(rest, "%")) {
      text += take_one_of(rest, "%") ? "%" : field();
      text += take_until(rest, "%");
      require_text_fits(text.size());
    }
    // Python takes whatever has keys or indices for a table of names, which need not be used.
    const bool is_table =
        arguments.mapping() || arguments.has_flavor(Flavor::List) || arguments.is<Value::Undefined>();
    require(is_table || num_used == positional.size(), "the format does not use all of its arguments");
    return paid_like(pattern, std::move(text), budget);
  }

  const Value& next() { return positional_argument(positional, num_used++); }

  std::string field() {
    budget.spend(kFieldSteps);
    const Value* named = nullptr;
    if (take_one_of(rest, "(")) {
      if (!arguments.mapping()) reject("a format with names needs a mapping, not ", arguments.describe());
      named = &named_argument(arguments.mapping()->entries, take_bracketed(rest, '(', ')'), budget);
    }
    FormatSpec spec = take_spec();
    const Value& value = named ? *named : next();
    if (const char conversion = take_one_of(rest, "srac")) {
      std::string text = conversion != 'c'
                             ? converted(value, conversion, budget)
                             : (value.string() ? *value.string() : character_with_code(value.as_integer()));
      require(conversion != 'c' || count_characters(text) == 1, "'%c' takes one character");
      if (conversion == 'c') spec.precision.reset();
      if (pattern.is_markup() && !(value.is_markup() && conversion == 's'))
        text = *escape(text, budget).string();
      return format_text(
          text, {.align = spec.align == '<' ? '<' : '>', .width = spec.width, .precision = spec.precision},
          budget);
    }
    if (take_one_of(rest, "diu")) return format_integer(truncated(value, budget), spec, budget);
    spec.type = take_one_of(rest, "oxX");
    if (spec.type != 0) return format_integer(value, spec, budget);
    spec.type = take_one_of(rest, "eEfFgG");
    require(spec.type != 0, "a '%' in the format is followed by no known type; write a percent sign as '%%'");
    return format_real(value.as_real(), spec, budget);
  }

  FormatSpec take_spec() {
    FormatSpec spec;
    while (const char flag = take_one_of(rest, "-+ #0")) {
      if (flag == '#') spec.alternate = true;
      if (flag == '+' || (flag == ' ' && spec.sign != '+')) spec.sign = flag;
      if (flag == '-' || (flag == '0' && spec.align != '<')) spec.align = flag == '-' ? '<' : '=';
    }
    if (take_one_of(rest, "*")) {
      const int64_t width = next().as_integer();
      if (width < 0) spec.align = '<';
      spec.width = width < 0 ? -static_cast<size_t>(width) : width;
    } else {
      spec.width = take_count(rest);
    }
    if (spec.align == '=') spec.fill = "0";
    if (take_one_of(rest, ".")) {
      spec.precision = take_one_of(rest, "*") ? std::max<int64_t>(next().as_integer(), 0) : take_count(rest);
    }
    take_one_of(rest, "hlL");
    return spec;
  }
};

// [[fill]align][sign][z][#][0][width][grouping][.precision][type]
FormatSpec parse_spec(const std::string_view whole, bool is_for_number) {
  FormatSpec spec;
  std::string_view rest = whole;
  const std::string_view first = take_character(rest);
  spec.align = take_one_of(rest, "<>^=");
  const bool has_fill = spec.align != 0;
  if (has_fill) {
    spec.fill = first;
  } else {
    rest = whole;
    spec.align = take_one_of(rest, "<>^=");
  }
  if (const char sign = take_one_of(rest, "+- ")) spec.sign = sign;
  spec.no_negative_zero = take_one_of(rest, "z") != 0;
  spec.alternate = take_one_of(rest, "#") != 0;
  if (!has_fill && take_one_of(rest, "0")) {
    spec.fill = "0";
    if (spec.align == 0 && is_for_number) spec.align = '=';
  }
  spec.width = take_count(rest);
  spec.grouping = take_one_of(rest, ",_");
  if (take_one_of(rest, ".")) spec.precision = take_count(rest);
  require(rest.size() <= 1, "'", first_characters(whole, 100), "' is not a format");
  if (!rest.empty()) spec.type = rest[0];
  return spec;
}

struct BraceFormatter {
  const Items& positional;
  const Entries& named;
  bool escapes;
  Budget& budget;
  size_t num_used = 0;

  // A field's format spec may contain fields, but only one level deep.
  std::string fill(std::string_view rest, int depth) {
    budget.spend(rest.size() / 4);
    std::string text(take_until(rest, "{}"));
    while (const char brace = take_one_of(rest, "{}")) {
      if (take_one_of(rest, {&brace, 1})) {
        text += brace;
      } else {
        require(brace == '{', "the format has a single '}'; write it as '}}'");
        require(depth < 2, "the format's fields nest too deeply");
        text += field(take_bracketed(rest, '{', '}'), depth);
      }
      text += take_until(rest, "{}");
      require_text_fits(text.size());
    }
    return text;
  }

  std::string field(std::string_view rest, int depth) {
    budget.spend(kFieldSteps);
    Value value = take_value(rest);
    if (take_one_of(rest, "!")) {
      const char conversion = take_one_of(rest, "sra");
      require(conversion != 0, "expected 's', 'r' or 'a' after '!' in the format");
      value = converted(value, conversion, budget);
    }
    require(rest.empty() || take_one_of(rest, ":") != 0, "expected ':' in the format");
    const std::string text = formatted(value, fill(rest, depth + 1));
    return escapes && !value.is_markup() ? *escape(text, budget).string() : text;
  }

  Value take_value(std::string_view& rest) {
    const std::string_view name = take_until(rest, ".[!:");
    const Value key = name.empty() ? Value(static_cast<int64_t>(num_used++)) : key_named(name, budget);
    Value value =
        key.string() ? named_argument(named, key, budget) : positional_argument(positional, key.as_integer());
    while (const char opener = take_one_of(rest, ".[")) {
      value = opener == '.' ? attribute_of(value, paid(take_until(rest, ".[!:"), budget), budget)
                            : subscript_of(value, key_named(take_bracketed(rest, '[', ']'), budget), budget);
    }
    return value;
  }

  std::string formatted(const Value& value, std::string_view format) {
    if (format.empty()) return to_text(value, budget);
    const FormatSpec spec = parse_spec(format, value.is_any_number());
    if (value.string()) return format_text(*value.string(), spec, budget);
    if (!value.is_any_number()) reject("cannot give a format to ", value.describe());
    return value.is<double>() ? format_real(value.as_real(), spec, budget)
                              : format_integer(value, spec, budget);
  }
};

bool has_type(const FormatSpec& spec, std::string_view types) { return types.find(spec.type) != types.npos; }

void require_type(const FormatSpec& spec, std::string_view types, std::string_view kind) {
  require(spec.type == 0 || has_type(spec, types), "cannot format ", kind, " as '", spec.type, "'");
}

// Python allows any width and precision, so the budget is charged before allocating.
void pay_for_room(const FormatSpec& spec, Budget& budget) {
  budget.spend(spec.width);
  budget.spend(spec.precision.value_or(0));
}

// '=' puts the padding between the two parts.
std::string aligned(const std::string& head, std::string_view tail, const FormatSpec& spec, char usual,
                    Budget& budget) {
  const size_t spare = spec.width - std::min(spec.width, head.size() + count_characters(tail));
  const char align = spec.align != 0 ? spec.align : usual;
  if (align == '=') return head + padded(tail, spare, 0, spec.fill, budget);
  const size_t before = align == '<' ? 0 : (align == '^' ? spare / 2 : spare);
  return padded(head + std::string(tail), before, spare - before, spec.fill, budget);
}

// Zeros that bring the result to `least_size` are grouped too.
std::string grouped(std::string_view digits, size_t least_size, size_t group_size, char separator) {
  std::string text;
  for (size_t count = 0; count < digits.size() || text.size() < least_size; ++count) {
    if (count > 0 && count % group_size == 0) text += separator;
    text += count < digits.size() ? digits[digits.size() - 1 - count] : '0';
  }
  std::ranges::reverse(text);
  return text;
}

// `digits` has no sign, and may go on with a fraction or an exponent.
std::string lay_out_number(bool is_negative, std::string digits, const FormatSpec& spec, Budget& budget) {
  const bool is_decimal = !has_type(spec, "boxX");
  std::string head = is_negative ? "-" : std::string(spec.sign == '-' ? 0 : 1, spec.sign);
  if (spec.alternate && !is_decimal) head += {'0', spec.type};
  const size_t whole =
      is_decimal ? std::min(digits.find_first_not_of("0123456789"), digits.size()) : digits.size();
  if (spec.grouping != 0 && whole > 0) {
    const size_t others = std::min(spec.width, head.size() + digits.size() - whole);
    const size_t least_size = spec.align == '=' && spec.fill == "0" ? spec.width - others : 0;
    digits.replace(0, whole, grouped({digits.data(), whole}, least_size, is_decimal ? 3 : 4, spec.grouping));
  }
  return aligned(head, has_type(spec, "EFGX") ? upper_case(digits) : digits, spec, '>', budget);
}

// Like 'g', except that the result always looks like a float.
std::string untyped_digits(double size, int precision) {
  std::string digits = real_digits(size, 'g', precision);
  if (digits.find_first_of(".e") != std::string::npos) return digits;
  if (std::ssize(digits) < precision) return digits + ".0";
  const size_t num_significant = digits.find_last_not_of('0') + 1;
  return real_digits(size, 'e', std::max(static_cast<int>(num_significant) - 1, 0));
}

}  // namespace

Value format_percent(const Value& pattern, const Value& arguments, Budget& budget) {
  return PercentFormatter{pattern, arguments, budget}.run();
}

Value format_braces(const Value& pattern, const Items& positional, const Entries& named, Budget& budget) {
  BraceFormatter formatter{positional, named, pattern.is_markup(), budget};
  return paid_like(pattern, formatter.fill(pattern.as_string(), 0), budget);
}

std::string format_text(std::string_view text, const FormatSpec& spec, Budget& budget) {
  require_type(spec, "s", "a string");
  budget.scan(text.size());
  return aligned("", spec.precision ? first_characters(text, *spec.precision) : text, spec, '<', budget);
}

std::string format_integer(const Value& integer, const FormatSpec& spec, Budget& budget) {
  if (has_type(spec, "eEfFgG%")) return format_real(integer.as_real(), spec, budget);
  require_type(spec, "bcdnoxX", "an integer");
  pay_for_room(spec, budget);
  if (spec.type == 'c') return aligned("", character_with_code(integer.as_integer()), spec, '>', budget);
  std::string digits(65, '\0');
  if (integer.is<Value::LongInteger>() && !has_type(spec, "boxX")) {
    digits = to_text(integer, budget);
  } else {
    const int base = spec.type == 'b' ? 2 : (spec.type == 'o' ? 8 : (has_type(spec, "xX") ? 16 : 10));
    char* const begin = digits.data();
    digits.resize(std::to_chars(begin, begin + digits.size(), integer.as_integer(), base).ptr - begin);
  }
  const bool is_negative = std::erase(digits, '-') > 0;
  digits.insert(0, std::max(spec.precision.value_or(0), digits.size()) - digits.size(), '0');
  return lay_out_number(is_negative, std::move(digits), spec, budget);
}

std::string format_real(double real, const FormatSpec& spec, Budget& budget) {
  require_type(spec, "eEfFgGn%", "a float");
  if (spec.alternate) unsupported("formatting a float with '#'");
  pay_for_room(spec, budget);
  const double size = std::abs(spec.type == '%' ? 100 * real : real);
  const auto precision = static_cast<int>(spec.precision.value_or(6));
  std::string digits;
  if (!std::isfinite(size) || (spec.type == 0 && !spec.precision)) {
    digits = to_text(size, budget);
  } else if (spec.type == 0) {
    digits = untyped_digits(size, std::max(precision, 1));
  } else {
    digits = real_digits(size, has_type(spec, "fF%") ? 'f' : (has_type(spec, "eE") ? 'e' : 'g'), precision);
  }
  const bool drops_sign = std::isnan(real) || (spec.no_negative_zero && parse_real(digits) == 0);
  if (spec.type == '%') digits += '%';
  return lay_out_number(std::signbit(real) && !drops_sign, std::move(digits), spec, budget);
}

std::string padded(std::string_view text, size_t before, size_t after, std::string_view fill,
                   Budget& budget) {
  for (const size_t count : {before, after}) budget.spend(count / 4);
  require_text_fits(text.size() + (before + after) * fill.size());
  std::string result;
  for (size_t done = 0; done < before; ++done) result += fill;
  result += text;
  for (size_t done = 0; done < after; ++done) result += fill;
  return result;
}

std::string character_with_code(int64_t code) {
  require(code >= 0 && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF), "no character has the code ",
          code);
  std::string text;
  append_utf8(text, static_cast<char32_t>(code));
  return text;
}

}  // namespace shoal::text::jinja
