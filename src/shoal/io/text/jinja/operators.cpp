#include "shoal/io/text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "shoal/io/text/jinja/format.h"
#include "shoal/io/text/jinja/numbers.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

Value integer_arithmetic(Operator operation, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflows = false;
  if (operation == Operator::Add) {
    overflows = __builtin_add_overflow(left, right, &result);
  } else if (operation == Operator::Subtract) {
    overflows = __builtin_sub_overflow(left, right, &result);
  } else if (operation == Operator::Multiply) {
    overflows = __builtin_mul_overflow(left, right, &result);
  } else if (operation == Operator::Power) {
    // With an exponent above 64 only the bases -1, 0 and 1 fit, and their powers repeat.
    result = 1;
    for (int64_t count = std::min(right, 64 + right % 2); count > 0 && !overflows; --count) {
      overflows = __builtin_mul_overflow(result, left, &result);
    }
  } else if (left == INT64_MIN && right == -1) {
    overflows = true;
  } else {
    // Python rounds a quotient down, not towards zero.
    const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
    result = operation == Operator::Modulo ? left % right + (rounded_up ? right : 0)
                                           : left / right - (rounded_up ? 1 : 0);
  }
  if (overflows) unsupported("calculating an integer of more than 64 bits");
  return result;
}

Value real_arithmetic(Operator operation, double left, double right) {
  if (operation == Operator::Add) return left + right;
  if (operation == Operator::Subtract) return left - right;
  if (operation == Operator::Multiply) return left * right;
  if (operation == Operator::Divide) return left / right;
  if (operation == Operator::Power) {
    const double power = std::pow(left, right);
    require(std::isfinite(power) || !std::isfinite(left + right), "this power is not a finite number");
    return power;
  }
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  if (operation == Operator::Modulo) return std::copysign(remainder, right);
  return std::round((left - remainder) / right);
}

Value add(const Value& left, const Value& right, Budget& budget) {
  if (left.string() && right.string()) {
    if (left.is_markup() || right.is_markup()) {
      return Value::markup(*escape(left, budget).string() + *escape(right, budget).string());
    }
    std::string sum;
    sum.reserve(left.extent() + right.extent());
    sum.append(*left.string()).append(*right.string());
    return sum;
  }
  if (!left.is_list_or_tuple() || !right.has_flavor(left.sequence()->flavor)) {
    reject("cannot add ", left.describe(), " and ", right.describe());
  }
  Items items = left.sequence()->items;
  items.insert(items.end(), right.sequence()->items.begin(), right.sequence()->items.end());
  return {std::move(items), left.sequence()->flavor};
}

Value repeat(const Value& part, int64_t count, Budget& budget) {
  const size_t times = part.extent() == 0 ? 0 : std::clamp<int64_t>(count, 0, kMaxTextBytes + 1);
  if (part.string()) {
    require_text_fits(times * part.extent());
    budget.scan(times);
    std::string text;
    for (size_t done = 0; done < times; ++done) text += *part.string();
    return part.is_markup() ? Value::markup(std::move(text)) : std::move(text);
  }
  if (!part.is_list_or_tuple()) reject("cannot repeat ", part.describe());
  budget.spend(times * part.extent());
  const Items& once = part.sequence()->items;
  Items items;
  for (size_t done = 0; done < times; ++done) items.insert(items.end(), once.begin(), once.end());
  return {std::move(items), part.sequence()->flavor};
}

Value arithmetic(Operator operation, const Value& left, const Value& right, Budget& budget) {
  if (left.is_any_number() && right.is_any_number()) {
    const bool divides =
        operation == Operator::Divide || operation == Operator::FloorDivide || operation == Operator::Modulo;
    require(!divides || right.truthy(), "division by zero");
    const bool gives_real = left.is<double>() || right.is<double>() || operation == Operator::Divide ||
                            (operation == Operator::Power && right.as_real() < 0);
    return !gives_real ? integer_arithmetic(operation, left.as_integer(), right.as_integer())
                       : real_arithmetic(operation, left.as_real(), right.as_real());
  }
  if (operation == Operator::Add) return paid(add(left, right, budget), budget);
  if (operation == Operator::Multiply && (left.is_integral() || right.is_integral())) {
    const bool count_first = left.is_integral();
    return paid(repeat(count_first ? right : left, (count_first ? left : right).as_integer(), budget),
                budget);
  }
  if (operation == Operator::Modulo && left.string()) return format_percent(left, right, budget);
  reject("cannot do arithmetic on ", left.describe(), " and ", right.describe());
}

bool contains(const Value& container, const Value& wanted, Budget& budget) {
  if (container.string()) {
    budget.scan(container.extent());
    return find_text(*container.string(), wanted.as_string()) != std::string_view::npos;
  }
  if (container.mapping()) return find_entry(container.mapping()->entries, wanted, budget) != nullptr;
  if (container.is<Value::Undefined>()) return false;
  if (!container.sequence()) reject("cannot look for a value in ", container.describe());
  return std::ranges::any_of(container.sequence()->items,
                             [&](const Value& item) { return equal(item, wanted, budget); });
}

}  // namespace

Value operate(Operator operation, const Value& left, const Value& right, Budget& budget) {
  switch (operation) {
    case Operator::Concatenate:
      return paid(to_text(left, budget) + to_text(right, budget), budget);
    case Operator::Equal:
      return equal(left, right, budget);
    case Operator::NotEqual:
      return !equal(left, right, budget);
    case Operator::Less:
      return less(left, right, budget);
    case Operator::LessEqual:
      return less(left, right, budget) || equal(left, right, budget);
    case Operator::Greater:
      return less(right, left, budget);
    case Operator::GreaterEqual:
      return less(right, left, budget) || equal(left, right, budget);
    case Operator::In:
      return contains(right, left, budget);
    case Operator::NotIn:
      return !contains(right, left, budget);
    default:
      return arithmetic(operation, left, right, budget);
  }
}

Value negate(const Value& number, Budget& budget) {
  if (number.is<double>()) return -number.as_real();
  if (!number.is<Value::LongInteger>()) return arithmetic(Operator::Subtract, int64_t{0}, number, budget);
  const std::string digits = to_text(number, budget);
  budget.spend(digits.size());
  return *parse_integer(digits.starts_with('-') ? digits.substr(1) : "-" + digits, 10);
}

}  // namespace shoal::text::jinja
