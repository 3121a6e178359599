// The filters that make or round numbers.

#include <algorithm>
#include <cmath>

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/numbers.h"
#include "shoal/io/text/jinja/operators.h"

namespace shoal::text::jinja {
namespace {

std::optional<double> real_in(Call& call) {
  if (call.subject.is_any_number() || call.subject.is<Value::Undefined>()) return call.subject.as_real();
  return call.subject.string() ? parse_real(call.characters()) : std::nullopt;
}

Value to_real(Call& call) {
  const std::optional<double> real = real_in(call);
  return real ? Value(*real) : call.bound[0].value_or(0.0);
}

Value to_integer(Call& call) {
  if (call.subject.is_any_number() && !call.subject.is<double>()) return truncated(call.subject, call.budget);
  if (call.subject.string()) {
    const auto base = static_cast<int>(std::clamp<int64_t>(call.integer_or(1, 10), -1, 99));
    if (const std::optional<Value> integer = parse_integer(call.characters(), base)) return *integer;
  }
  const std::optional<double> real = real_in(call);
  return real && std::isfinite(*real) ? truncated(*real, call.budget) : call.bound[0].value_or(int64_t{0});
}

Value absolute(Call& call) {
  if (call.subject.is<double>()) return std::abs(call.subject.as_real());
  return call.subject.as_real() < 0 ? negate(call.subject, call.budget)
                                    : truncated(call.subject, call.budget);
}

// Halves go to the even neighbour, as in Python.
Value round_integer(const Value& integer, int64_t places, Budget& budget) {
  if (places >= 0) return truncated(integer, budget);
  const Value unit = operate(Operator::Power, int64_t{10}, negate(places, budget), budget);
  const int64_t below = operate(Operator::FloorDivide, integer, unit, budget).as_integer();
  const int64_t twice_rest = 2 * operate(Operator::Modulo, integer, unit, budget).as_integer();
  const bool goes_up = twice_rest == unit.as_integer() ? below % 2 != 0 : twice_rest > unit.as_integer();
  return operate(Operator::Multiply, below + (goes_up ? 1 : 0), unit, budget);
}

// Printing rounds the exact value, where scaling by a power of ten would round twice.
double round_real(double real, int64_t places) {
  constexpr int64_t kMaxPlaces = 308;
  if (places > kMaxPlaces) return real;
  if (places >= 0) return *parse_real(real_digits(real, 'f', static_cast<int>(places)));
  const double unit = std::pow(10.0, -static_cast<double>(std::max(places, -kMaxPlaces)));
  return std::nearbyint(real / unit) * unit;
}

Value round_filter(Call& call) {
  call.budget.spend(20);  // A float may have hundreds of digits.
  const std::string_view method = call.text_or(1, "common");
  const int64_t places = call.integer_or(0, 0);
  if (method == "ceil" || method == "floor") {
    const double scale = std::pow(10.0, places);
    const double scaled = call.subject.as_real() * scale;
    // Adding zero drops the sign of a negative zero, as Python's detour through an integer does.
    return (method == "ceil" ? std::ceil(scaled) : std::floor(scaled)) / scale + 0.0;
  }
  require(method == "common", "'round' takes the method 'common', 'ceil' or 'floor'");
  if (!call.subject.is<double>()) return round_integer(call.subject, places, call.budget);
  const double rounded = round_real(call.subject.as_real(), places);
  return call.bound[0] && !call.has(0) ? truncated(rounded, call.budget) : rounded;
}

Value filesizeformat(Call& call) {
  const std::optional<double> bytes = real_in(call);
  if (!bytes) reject("expected a number but got ", call.subject.describe());
  const double base = call.flag(0) ? 1024 : 1000;
  if (*bytes == 1) return "1 Byte";
  if (*bytes < base) return paid(real_digits(std::trunc(*bytes) + 0.0, 'f', 0) + " Bytes", call.budget);
  const std::string_view prefixes = call.flag(0) ? "KMGTPEZY" : "kMGTPEZY";
  size_t index = 0;
  while (index + 1 < prefixes.size() && !(*bytes < std::pow(base, index + 2))) ++index;
  const std::string size = real_digits(base * *bytes / std::pow(base, index + 2), 'f', 1);
  return paid(size + ' ' + prefixes[index] + (call.flag(0) ? "iB" : "B"), call.budget);
}

constexpr Builtin kNumberFilters[] = {
    {"abs", absolute},
    {"filesizeformat", filesizeformat, {"binary"}},
    {"float", to_real, {"default"}},
    {"int", to_integer, {"default", "base"}},
    {"round", round_filter, {"precision", "method"}},
};

}  // namespace

Table number_filters() { return kNumberFilters; }

}  // namespace shoal::text::jinja
