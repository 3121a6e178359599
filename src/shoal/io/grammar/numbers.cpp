#include "shoal/io/grammar/numbers.h"

#include <array>
#include <charconv>
#include <cmath>
#include <iomanip>

#include "shoal/core/error.h"

namespace shoal::grammar {
namespace {

// Without limits, a model could write digits until its reply is cut off.
constexpr int kMostWholeDigits = 30;
constexpr long double kTooLarge = 1e30L;
constexpr const char* kFraction = R"(("." [0-9]{1,20})?)";

constexpr int64_t kMostListedMultiples = 1024;
constexpr int64_t kLargestFactorOfRule = 128;

// A number that is not negative.
struct Decimal {
  std::string digits;  // Without the point, and without zeros at the end.
  int whole;           // How many digits stand before the point.
};

Decimal decimal_of(long double value, bool is_integer) {
  std::array<char, 400> shortest{};
  std::to_chars(shortest.begin(), shortest.end(), static_cast<double>(value), std::chars_format::fixed);
  std::string text = is_integer ? concat(std::fixed, std::setprecision(0), value) : shortest.data();
  const size_t point = std::min(text.find('.'), text.size());
  text.erase(point, 1);
  text.erase(text.find_last_not_of('0') + 1);
  return {text, static_cast<int>(point)};
}

// What may follow digits that so far equal those of both bounds. `low` and `high` are the bounds' remaining
// digits, and `high` is unset once it no longer matters. `whole` more digits come before the point, so it is
// negative after that.
std::string digits_between(std::string_view low, std::optional<std::string_view> high, int whole,
                           bool is_integer) {
  if (whole == 0 && is_integer) return "";
  if (low.empty() && !high) {
    if (whole < 0) return "[0-9]{0,20}";
    return repeated("[0-9]", whole, whole) + " " + (is_integer ? "" : kFraction);
  }
  if (whole <= 0 && low.empty() && high->empty()) return whole == 0 ? R"(".0"?)" : R"("0"?)";

  const auto rest_of = [](std::string_view digits) { return digits.substr(digits.empty() ? 0 : 1); };
  std::vector<std::string> alternatives;
  const auto add = [&](char from, char to, std::string_view next_low,
                       std::optional<std::string_view> next_high) {
    alternatives.push_back(
        concat("[", from, "-", to, "] ", digits_between(next_low, next_high, whole - 1, is_integer)));
  };
  char first = low.empty() ? '0' : low[0];
  char last = !high ? '9' : (high->empty() ? '0' : high->front());
  if (high && first == last) {
    add(first, first, rest_of(low), rest_of(*high));
  } else {
    if (!low.empty()) add(first, first, rest_of(low), std::nullopt);
    if (high) add(last, last, "", rest_of(*high));
    first += low.empty() ? 0 : 1;
    last -= high ? 1 : 0;
    if (first <= last) add(first, last, "", std::nullopt);
  }
  const std::string digits = (whole == 0 ? R"("." )" : "") + any_of(alternatives);
  return whole <= 0 && low.empty() ? "(" + digits + ")?" : digits;
}

// For 0 <= lowest <= highest.
std::string magnitudes(long double lowest, long double highest, bool is_integer) {
  const Decimal low = decimal_of(std::abs(lowest), is_integer);
  std::optional<Decimal> high;
  if (highest < kTooLarge) high = decimal_of(std::abs(highest), is_integer);
  if (high && high->whole == low.whole)
    return digits_between(low.digits, high->digits, low.whole, is_integer);

  std::vector<std::string> by_length = {digits_between(low.digits, std::nullopt, low.whole, is_integer)};
  const int longest_unbounded = high ? high->whole - 1 : kMostWholeDigits;
  if (longest_unbounded > low.whole) {
    by_length.push_back(concat("[1-9] ", repeated("[0-9]", low.whole, longest_unbounded - 1), " ",
                               is_integer ? "" : kFraction));
  }
  if (high) by_length.push_back(digits_between("1", high->digits, high->whole, is_integer));
  return any_of(by_length);
}

std::optional<std::string> signed_numbers(long double lowest, long double highest, bool is_integer) {
  if (lowest > highest || lowest >= kTooLarge || highest <= -kTooLarge) return std::nullopt;
  std::vector<std::string> by_sign;
  if (highest >= 0) by_sign.push_back(magnitudes(std::max(lowest, 0.0L), highest, is_integer));
  if (lowest < 0) {
    by_sign.push_back(R"("-" )" +
                      magnitudes(std::max(-highest, is_integer ? 1.0L : 0.0L), -lowest, is_integer));
  }
  return any_of(by_sign);
}

// The smallest double that is at least `bound`. Just above zero, that would have over 300 digits.
long double double_above(long double bound) {
  const auto nearest = static_cast<double>(bound);
  const double above = nearest < bound ? std::nextafter(nearest, HUGE_VAL) : nearest;
  return above == std::numeric_limits<double>::denorm_min() ? 1e-20 : above;
}

// One rule for each remainder reads the digits.
std::string positive_multiples(int64_t factor, Rules& rules) {
  std::vector<std::string> names;
  names.reserve(factor);
  for (int64_t remainder = 0; remainder < factor; ++remainder) names.push_back(rules.new_name());
  const auto next_digit = [&](int64_t remainder, int first) {
    std::vector<std::string> steps;
    for (int digit = first; digit <= 9; ++digit) {
      steps.push_back(concat('"', digit, "\" ", names[(remainder * 10 + digit) % factor]));
    }
    return any_of(steps);
  };
  for (int64_t remainder = 0; remainder < factor; ++remainder) {
    rules.define(names[remainder], (remainder == 0 ? R"("" | )" : "") + next_digit(remainder, 0));
  }
  return next_digit(0, 1);
}

}  // namespace

std::optional<std::string> json_number(const Interval& interval) {
  if (std::isinf(interval.lowest) && std::isinf(interval.highest)) {
    return concat(R"("-"? ("0" | [1-9] [0-9]{0,29}) )", kFraction, " ([eE] [+\\-]? [0-9] [0-9]?)?");
  }
  return signed_numbers(double_above(interval.lowest), -double_above(-interval.highest), false);
}

std::optional<std::string> json_integer(const Interval& interval) {
  return signed_numbers(std::ceil(interval.lowest), std::floor(interval.highest), true);
}

std::optional<std::string> json_multiple(int64_t factor, const Interval& interval, Rules& rules) {
  if (factor == 1) return json_integer(interval);
  const long double first = std::ceil(std::ceil(interval.lowest) / factor);
  const long double last = std::floor(std::floor(interval.highest) / factor);
  if (first > last) return std::nullopt;
  std::vector<std::string> multiples;
  if (last - first < kMostListedMultiples && std::max(-interval.lowest, interval.highest) < 1e15L) {
    for (auto times = static_cast<int64_t>(first); times <= last; ++times) {
      multiples.push_back(quote(std::to_string(times * factor)));
    }
    return any_of(multiples);
  }
  require(
      factor <= kLargestFactorOfRule && std::isinf(last) && (std::isinf(first) || first == 0 || first == 1),
      "it can be enforced if the bounds leave at most ", kMostListedMultiples,
      " multiples, or if it is at most ", kLargestFactorOfRule, " and the only bound is a minimum of zero");
  multiples.push_back((first < 0 ? R"("-"? )" : "") + positive_multiples(factor, rules));
  if (first <= 0) multiples.push_back(quote("0"));
  return any_of(multiples);
}

}  // namespace shoal::grammar
