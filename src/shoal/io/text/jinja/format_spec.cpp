#include "shoal/io/text/jinja/format_spec.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "shoal/core/encoding.h"
#include "shoal/io/text/jinja/numbers.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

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
