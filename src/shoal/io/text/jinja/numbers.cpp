#include "shoal/io/text/jinja/numbers.h"

#include <unicode/uchar.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "shoal/core/strings.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

struct Numeral {
  bool is_negative = false;
  std::string digits;  // In lower case, with the digits of any script as ASCII.
};

Numeral read_numeral(std::string_view text) {
  text = trim(text);
  Numeral numeral{.is_negative = text.starts_with('-')};
  if (numeral.is_negative || text.starts_with('+')) text.remove_prefix(1);
  while (!text.empty()) {
    const std::string_view character = take_character(text);
    const int digit = character.size() > 1 ? u_charDigitValue(code_point_of(character)) : -1;
    numeral.digits += digit < 0 ? character[0] : static_cast<char>('0' + digit);
  }
  numeral.digits = to_lower(numeral.digits);
  return numeral;
}

bool is_digit_in(char letter, int base) {
  return std::string_view("0123456789abcdefghijklmnopqrstuvwxyz", base).find(letter) != std::string::npos;
}

// False if an underscore is not between two digits.
bool drop_underscores(std::string& digits, int base) {
  for (size_t at = digits.find('_'); at != std::string::npos; at = digits.find('_', at + 1)) {
    if (at == 0 || !is_digit_in(digits[at - 1], base) || !is_digit_in(digits[at + 1], base)) return false;
  }
  std::erase(digits, '_');
  return true;
}

}  // namespace

std::optional<Value> parse_integer(std::string_view text, int base) {
  auto [is_negative, digits] = read_numeral(text);
  for (const auto& [prefix, meant] : {std::pair("0b", 2), std::pair("0o", 8), std::pair("0x", 16)}) {
    if (!digits.starts_with(prefix) || (base != 0 && base != meant)) continue;
    digits.erase(0, digits[2] == '_' ? 3 : 2);
    base = meant;
  }
  if (base == 0 && (!digits.starts_with('0') || digits.find_first_not_of("0_") == std::string::npos))
    base = 10;
  const auto is_valid = [&](char letter) { return is_digit_in(letter, base); };
  if (base < 2 || base > 36 || digits.empty() || !drop_underscores(digits, base) ||
      !std::ranges::all_of(digits, is_valid)) {
    return std::nullopt;
  }
  digits.replace(0, std::min(digits.find_first_not_of('0'), digits.size() - 1), is_negative ? "-" : "");
  int64_t integer = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), integer, base).ec == std::errc()) {
    return integer;
  }
  if (base != 10) unsupported("an integer of more than 64 bits in base ", base);
  return Value::LongInteger{std::make_shared<const std::string>(std::move(digits))};
}

std::optional<double> parse_real(std::string_view text) {
  auto [is_negative, digits] = read_numeral(text);
  if (digits.starts_with('-') || digits.ends_with(')') || !drop_underscores(digits, 10)) return std::nullopt;
  double real = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), real);
  if (error == std::errc::invalid_argument || end != digits.data() + digits.size()) return std::nullopt;
  if (error == std::errc::result_out_of_range) {
    const bool has_exponent = digits.find('e') != std::string::npos;
    const bool is_tiny = has_exponent ? digits.find('-') != std::string::npos : digits.starts_with("0.");
    real = is_tiny ? 0 : HUGE_VAL;
  }
  return is_negative ? -real : real;
}

Value truncated(const Value& number, Budget& budget) {
  if (number.is<Value::LongInteger>()) return number;
  if (number.is_integral()) return number.as_integer();
  const double real = std::trunc(number.as_real());
  require(std::isfinite(real), "cannot make an integer of ", real);
  return paid(*parse_integer(real_digits(real, 'f', 0), 10), budget);
}

std::string real_digits(double real, char type, int precision) {
  constexpr size_t kMaxWholeBytes = 320;
  const auto format = type == 'f'   ? std::chars_format::fixed
                      : type == 'e' ? std::chars_format::scientific
                                    : std::chars_format::general;
  std::string text(kMaxWholeBytes + precision, '\0');
  text.resize(std::to_chars(text.data(), text.data() + text.size(), real, format, precision).ptr -
              text.data());
  return text;
}

}  // namespace shoal::text::jinja
