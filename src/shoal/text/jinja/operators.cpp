#include "shoal/text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "shoal/text/jinja/print.h"
#include "shoal/text/jinja/unicode.h"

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
  } else if (left == INT64_MIN && right == -1) {
    overflows = true;
  } else {
    // Python rounds a quotient down, not towards zero.
    const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
    result = operation == Operator::Modulo ? left % right + (rounded_up ? right : 0)
                                           : left / right - (rounded_up ? 1 : 0);
  }
  if (overflows) unsupported("an integer of more than 64 bits");
  return result;
}

Value real_arithmetic(Operator operation, double left, double right) {
  if (operation == Operator::Add) return left + right;
  if (operation == Operator::Subtract) return left - right;
  if (operation == Operator::Multiply) return left * right;
  if (operation == Operator::Divide) return left / right;
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  if (operation == Operator::Modulo) return std::copysign(remainder, right);
  return std::round((left - remainder) / right);
}

std::string escaped_unless_markup(const Value& value) {
  if (value.is_markup()) return *value.string();
  constexpr std::string_view kSpecials = "&<>'\"";
  constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string text;
  for (const char& byte : *value.string()) {
    const size_t at = kSpecials.find(byte);
    text += at == std::string_view::npos ? std::string_view(&byte, 1) : kEntities[at];
  }
  return text;
}

Value add(const Value& left, const Value& right) {
  if (left.string() && right.string()) {
    if (left.is_markup() || right.is_markup()) {
      return Value::markup(escaped_unless_markup(left) + escaped_unless_markup(right));
    }
    std::string sum;
    sum.reserve(left.extent() + right.extent());
    sum.append(*left.string()).append(*right.string());
    return sum;
  }
  if (!left.is_list_or_tuple() || !right.sequence() || left.sequence()->flavor != right.sequence()->flavor) {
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
    return text;
  }
  if (!part.is_list_or_tuple()) reject("cannot repeat ", part.describe());
  budget.spend(times * part.extent());
  const Items& once = part.sequence()->items;
  Items items;
  for (size_t done = 0; done < times; ++done) items.insert(items.end(), once.begin(), once.end());
  return {std::move(items), part.sequence()->flavor};
}

Value arithmetic(Operator operation, const Value& left, const Value& right, Budget& budget) {
  if (left.is_number() && right.is_number()) {
    const bool divides =
        operation == Operator::Divide || operation == Operator::FloorDivide || operation == Operator::Modulo;
    require(!divides || right.truthy(), "division by zero");
    return left.is_integral() && right.is_integral() && operation != Operator::Divide
               ? integer_arithmetic(operation, left.as_integer(), right.as_integer())
               : real_arithmetic(operation, left.as_real(), right.as_real());
  }
  if (operation == Operator::Add) return paid(add(left, right), budget);
  if (operation == Operator::Multiply && (left.is_integral() || right.is_integral())) {
    const bool count_first = left.is_integral();
    return paid(repeat(count_first ? right : left, (count_first ? left : right).as_integer(), budget),
                budget);
  }
  if (operation == Operator::Modulo && left.string()) unsupported("formatting a string with '%'");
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

// The positions that a slice picks from `size` items: first, first + step, ... `count` of them.
struct Picks {
  int64_t first;
  int64_t step;
  int64_t count;
};

Picks resolve_slice(int64_t size, const Value& start, const Value& stop, const Value& stride) {
  const int64_t step = stride.is<Value::None>() ? 1 : std::clamp(stride.as_integer(), -size - 1, size + 1);
  require(step != 0, "a slice's step cannot be zero");
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = lowest + size;
  const auto resolve = [&](const Value& bound, int64_t if_absent) {
    if (bound.is<Value::None>()) return if_absent;
    const int64_t index = bound.as_integer();
    return std::clamp(index < 0 ? index + size : index, lowest, highest);
  };
  const int64_t first = resolve(start, step > 0 ? lowest : highest);
  const int64_t end = resolve(stop, step > 0 ? highest : lowest);
  return {first, step, std::max<int64_t>(0, (end - first + step - (step > 0 ? 1 : -1)) / step)};
}

std::string pick_characters(std::string_view text, const Picks& picks, int64_t size) {
  const bool forwards = picks.step > 0;
  int64_t to_skip = forwards ? picks.first : size - 1 - picks.first;
  std::string picked;
  for (int64_t left = picks.count; left > 0;) {
    const std::string_view character = forwards ? first_character(text) : last_character(text);
    text = text.substr(forwards ? character.size() : 0, text.size() - character.size());
    if (to_skip-- > 0) continue;
    picked += character;
    to_skip = std::abs(picks.step) - 1;
    --left;
  }
  return picked;
}

int64_t count_items(const Value& object, Budget& budget) {
  if (!object.string()) return static_cast<int64_t>(object.extent());
  budget.scan(2 * object.extent());
  return static_cast<int64_t>(count_characters(*object.string()));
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

Value item_of(const Value& object, const Value& key, Budget& budget) {
  if (object.is<Value::Undefined>()) reject("cannot look inside ", object.describe());
  if (object.mapping() || object.is<Namespace*>()) {
    const Entries& entries =
        object.mapping() ? object.mapping()->entries : (*object.get<Namespace*>())->entries;
    const Value* found = find_entry(entries, key, budget);
    return found ? *found : Value();
  }
  if (!key.is_integral() || !(object.string() || object.is_list_or_tuple())) return {};
  const int64_t size = count_items(object, budget);
  const int64_t index = key.as_integer() < 0 ? key.as_integer() + size : key.as_integer();
  if (index < 0 || index >= size) return {};
  if (object.string()) return paid(pick_characters(*object.string(), {index, 1, 1}, size), budget);
  return object.sequence()->items[index];
}

Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step,
               Budget& budget) {
  if (!object.string() && !object.is_list_or_tuple()) reject("cannot slice ", object.describe());
  const int64_t size = count_items(object, budget);
  const Picks picks = resolve_slice(size, start, stop, step);
  if (object.string()) return paid(pick_characters(*object.string(), picks, size), budget);
  Items items;
  items.reserve(picks.count);
  for (int64_t done = 0; done < picks.count; ++done) {
    items.push_back(object.sequence()->items[picks.first + done * picks.step]);
  }
  return paid({std::move(items), object.sequence()->flavor}, budget);
}

}  // namespace shoal::text::jinja
