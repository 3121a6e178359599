#include "shoal/io/text/jinja/operators.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "shoal/io/text/jinja/builtins.h"
#include "shoal/io/text/jinja/format.h"
#include "shoal/io/text/jinja/loop.h"
#include "shoal/io/text/jinja/numbers.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/syntax.h"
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

std::optional<Value> item_of(const Value& object, const Value& key, Budget& budget) {
  if (object.mapping()) {
    const Value* found = find_entry(object.mapping()->entries, key, budget);
    return found ? std::optional(*found) : std::nullopt;
  }
  if (!key.is_integral() || !object.is_indexable()) return std::nullopt;
  const int64_t size = count_items(object, budget);
  const int64_t index = key.as_integer() < 0 ? key.as_integer() + size : key.as_integer();
  if (index < 0 || index >= size) return std::nullopt;
  if (object.sequence()) return object.sequence()->items[index];
  return paid_like(object, pick_characters(*object.string(), {index, 1, 1}, size), budget);
}

Value macro_attribute(const Statement& macro, std::string_view name, Budget& budget) {
  if (name == "name") return Value::borrow(macro.name);
  if (name == "caller") return macro.takes_caller;
  if (name == "catch_varargs") return macro.takes_varargs;
  if (name == "catch_kwargs") return macro.takes_kwargs;
  if (name != "arguments") return {};
  Items names;
  for (const Parameter& parameter : macro.parameters) names.push_back(Value::borrow(parameter.name));
  return paid({std::move(names), Flavor::Tuple}, budget);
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

std::optional<Value> own_attribute(const Value& object, const Value& name, Budget& budget) {
  if (object.is<Value::Undefined>()) reject("cannot look inside ", object.describe());
  if (!name.string()) return std::nullopt;
  const std::string& word = *name.string();
  if (const Builtin* method = find_method(object, word)) {
    return paid(Value::Method{std::make_shared<const Value>(object), method}, budget);
  }
  // Jinja's sandbox makes mutating methods undefined, even if the mapping has a key of the same name.
  if (object.mapping()) return changes_a_mapping(word) ? std::optional(Value()) : std::nullopt;
  if (const auto* space = object.get<Namespace*>()) {
    const Value* found = find_entry((*space)->entries, name, budget);
    return found ? *found : Value();
  }
  if (const auto* loop = object.get<Loop*>()) return (*loop)->attribute(word);
  if (const auto* macro = object.get<Value::Macro>())
    return macro_attribute(*macro->definition, word, budget);
  if (const auto* cycler = object.get<Cycler*>(); cycler && word == "current") {
    return (*cycler)->items[(*cycler)->position];
  }
  if (object.sequence() && object.sequence()->is_group && (word == "grouper" || word == "list")) {
    return object.sequence()->items[word == "list" ? 1 : 0];
  }
  return std::nullopt;
}

Value attribute_of(const Value& object, const Value& name, Budget& budget) {
  std::optional<Value> found = own_attribute(object, name, budget);
  return found ? *std::move(found) : item_of(object, name, budget).value_or(Value());
}

Value subscript_of(const Value& object, const Value& key, Budget& budget) {
  std::optional<Value> found = item_of(object, key, budget);
  return found ? *std::move(found) : own_attribute(object, key, budget).value_or(Value());
}

Value follow(Value object, const Value& path, Budget& budget, const Value* fallback) {
  const auto step = [&](const Value& key) {
    object = subscript_of(object, key, budget);
    if (fallback && object.is<Value::Undefined>()) object = *fallback;
  };
  if (!path.string()) {
    if (!path.is<Value::None>()) step(path);
    return object;
  }
  for (std::string_view rest = *path.string();;) {
    const std::string_view part = rest.substr(0, rest.find('.'));
    step(key_named(part, budget));
    if (part.size() == rest.size()) return object;
    rest.remove_prefix(part.size() + 1);
  }
}

Value key_named(std::string_view text, Budget& budget) {
  int64_t index = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), index);
  budget.scan(end - text.begin());
  const bool is_index = error == std::errc() && end == text.end() && !text.starts_with('-');
  return is_index ? Value(index) : paid(text, budget);
}

Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step,
               Budget& budget) {
  if (!object.is_indexable()) reject("cannot slice ", object.describe());
  const int64_t size = count_items(object, budget);
  const Picks picks = resolve_slice(size, start, stop, step);
  if (object.string()) return paid_like(object, pick_characters(*object.string(), picks, size), budget);
  Items items;
  items.reserve(picks.count);
  for (int64_t done = 0; done < picks.count; ++done) {
    items.push_back(object.sequence()->items[picks.first + done * picks.step]);
  }
  return paid({std::move(items), object.sequence()->flavor}, budget);
}

}  // namespace shoal::text::jinja
