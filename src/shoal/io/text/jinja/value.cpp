#include "shoal/io/text/jinja/value.h"

#include <algorithm>
#include <list>

#include "shoal/io/text/jinja/numbers.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

// Comparing, printing and freeing a value all recurse, so its depth is limited when it is made.
int depth_around(const Value& inner) {
  int depth = 0;
  if (const Sequence* sequence = inner.sequence()) depth = sequence->depth;
  if (const Mapping* mapping = inner.mapping()) depth = mapping->depth;
  if (const auto* method = inner.get<Value::Method>()) depth = depth_around(*method->subject);
  require(depth < kMaxValueNesting, "a value nests more than ", kMaxValueNesting, " levels deep");
  return depth + 1;
}

bool equal_sequences(const Sequence& left, const Sequence& right, Budget& budget) {
  const auto same = [&](const Value& a, const Value& b) { return equal(a, b, budget); };
  if (left.flavor != right.flavor || left.items.size() != right.items.size()) return false;
  if (left.flavor == Flavor::Keys || left.flavor == Flavor::Pairs) {
    return std::ranges::is_permutation(left.items, right.items, same);
  }
  return left.flavor <= Flavor::Bytes ? std::ranges::equal(left.items, right.items, same) : &left == &right;
}

// Compares two integers, at least one of which is a LongInteger.
bool less_long(const Value& left, const Value& right) {
  const auto* a = left.get<Value::LongInteger>();
  const auto* b = right.get<Value::LongInteger>();
  const bool is_a_negative = a && a->digits->starts_with('-');
  const bool is_b_negative = b && b->digits->starts_with('-');
  if (!a || !b || is_a_negative != is_b_negative) return a ? is_a_negative : !is_b_negative;
  const std::string& first = *(is_a_negative ? b : a)->digits;
  const std::string& second = *(is_a_negative ? a : b)->digits;
  return first.size() == second.size() ? first < second : first.size() < second.size();
}

bool equal_mappings(const Mapping& left, const Mapping& right, Budget& budget) {
  const auto is_in_right = [&](const std::pair<Value, Value>& entry) {
    const Value* other = find_entry(right.entries, entry.first, budget);
    return other && equal(entry.second, *other, budget);
  };
  return left.entries.size() == right.entries.size() && std::ranges::all_of(left.entries, is_in_right);
}

}  // namespace

Value::Value(std::string text) : data_(Text{std::make_shared<const std::string>(std::move(text)), false}) {}

Value::Value(Items items, Flavor flavor) {
  int depth = 1;
  for (const Value& item : items) depth = std::max(depth, depth_around(item));
  data_ = std::make_shared<const Sequence>(Sequence{std::move(items), flavor, depth});
}

Value::Value(Entries entries) {
  int depth = 1;
  for (const auto& [key, value] : entries) depth = std::max({depth, depth_around(key), depth_around(value)});
  data_ = std::make_shared<const Mapping>(Mapping{std::move(entries), depth});
}

Value Value::borrow(const std::string& text) {
  Value value;
  value.data_ = Text{{std::shared_ptr<void>(), &text}, false};
  return value;
}

Value Value::markup(std::string text) {
  Value value(std::move(text));
  std::get<Text>(value.data_).is_markup = true;
  return value;
}

Value Value::group(Value grouper, Items members) {
  Sequence pair = *Value(Items{std::move(grouper), std::move(members)}, Flavor::Tuple).sequence();
  pair.is_group = true;
  Value value;
  value.data_ = std::make_shared<const Sequence>(std::move(pair));
  return value;
}

const Entries& Value::as_entries() const {
  if (!mapping()) reject("expected a mapping but got ", describe());
  return mapping()->entries;
}

const std::string& Value::as_string() const {
  if (!string()) reject("expected a string but got ", describe());
  return *string();
}

int64_t Value::as_integer() const {
  if (is<LongInteger>()) unsupported("calculating with ", describe());
  if (!is_integral()) reject("expected an integer but got ", describe());
  return is<bool>() ? static_cast<int64_t>(*get<bool>()) : *get<int64_t>();
}

double Value::as_real() const {
  if (const auto* integer = get<LongInteger>()) {
    constexpr size_t kBeyondAnyFloat = 400;  // Digits.
    return *parse_real(std::string_view(*integer->digits).substr(0, kBeyondAnyFloat));
  }
  if (!is_number()) reject("expected a number but got ", describe());
  return is<double>() ? *get<double>() : static_cast<double>(as_integer());
}

bool Value::truthy() const {
  if (is<bool>()) return *get<bool>();
  if (is<Undefined>() || is<None>()) return false;
  if (is_number()) return as_real() != 0;
  if (string() || mapping() || (sequence() && sequence()->flavor != Flavor::Generator)) return extent() > 0;
  return true;
}

const void* Value::identity() const {
  if (sequence()) return sequence();
  if (const auto* space = get<Namespace*>()) return *space;
  if (const auto* cycler = get<Cycler*>()) return *cycler;
  if (const auto* loop = get<Loop*>()) return *loop;
  if (const auto* function = get<const Builtin*>()) return *function;
  if (const auto* macro = get<Macro>()) return macro->definition;
  return mapping();
}

size_t Value::extent() const {
  if (string()) return string()->size();
  if (const auto* integer = get<LongInteger>()) return integer->digits->size();
  if (sequence()) return sequence()->items.size();
  return mapping() ? mapping()->entries.size() : 0;
}

std::string Value::describe() const {
  if (const auto* undefined = get<Undefined>()) {
    return undefined->name ? concat("the undefined value '", *undefined->name, "'") : "an undefined value";
  }
  if (sequence()) {
    constexpr const char* kFlavors[] = {"a list",          "a tuple",        "a range",
                                        "bytes",           "a view of keys", "a view of values",
                                        "a view of items", "a generator"};
    return kFlavors[static_cast<int>(sequence()->flavor)];
  }
  if (is<None>()) return "none";
  if (is<bool>()) return "a boolean";
  if (is<int64_t>()) return "an integer";
  if (is<LongInteger>()) return "an integer of more than 64 bits";
  if (is<double>()) return "a float";
  if (string()) return "a string";
  if (mapping()) return "a mapping";
  if (is<Namespace*>()) return "a namespace";
  if (is<Cycler*>()) return "a cycler";
  if (is<Loop*>()) return "a loop";
  return is<Method>() ? "a method" : "a function";
}

bool equal(const Value& left, const Value& right, Budget& budget) {
  budget.spend(1);
  if (left.string() && right.string()) {
    if (left.extent() != right.extent()) return false;
    budget.scan(left.extent());
    return *left.string() == *right.string();
  }
  if (left.is_integral() && right.is_integral()) return left.as_integer() == right.as_integer();
  if (left.is_any_number() && right.is_any_number()) {
    if (left.is<double>() || right.is<double>()) return left.as_real() == right.as_real();
    return !less(left, right, budget) && !less(right, left, budget);
  }
  if (left.sequence() && right.sequence()) {
    return equal_sequences(*left.sequence(), *right.sequence(), budget);
  }
  if (left.mapping() && right.mapping()) return equal_mappings(*left.mapping(), *right.mapping(), budget);
  if (left.identity()) return left.identity() == right.identity();
  return (left.is<Value::None>() && right.is<Value::None>()) ||
         (left.is<Value::Undefined>() && right.is<Value::Undefined>());
}

bool less(const Value& left, const Value& right, Budget& budget) {
  budget.spend(1);
  if (left.is_integral() && right.is_integral()) return left.as_integer() < right.as_integer();
  if (left.is_any_number() && right.is_any_number()) {
    budget.scan(left.extent() + right.extent());
    return left.is<double>() || right.is<double>() ? left.as_real() < right.as_real()
                                                   : less_long(left, right);
  }
  if (left.string() && right.string()) {
    budget.scan(std::min(left.extent(), right.extent()));
    return *left.string() < *right.string();  // UTF-8 sorts as its code points do.
  }
  if (!left.is_list_or_tuple() || !right.has_flavor(left.sequence()->flavor)) {
    reject("cannot order ", left.describe(), " and ", right.describe());
  }
  const auto before = [&](const Value& a, const Value& b) {
    return !equal(a, b, budget) && less(a, b, budget);
  };
  return std::ranges::lexicographical_compare(left.sequence()->items, right.sequence()->items, before);
}

const Value* find_entry(const Entries& entries, std::string_view key) {
  for (const auto& [candidate, value] : entries) {
    if (candidate.string() && *candidate.string() == key) return &value;
  }
  return nullptr;
}

const Value* find_entry(const Entries& entries, const Value& key, Budget& budget) {
  for (const auto& [candidate, value] : entries) {
    if (equal(candidate, key, budget)) return &value;
  }
  return nullptr;
}

void set_entry(Entries& entries, Value key, Value value, Budget& budget) {
  for (auto& entry : entries) {
    if (equal(entry.first, key, budget)) {
      entry.second = std::move(value);
      return;
    }
  }
  entries.emplace_back(std::move(key), std::move(value));
}

Entries sorted_by_key(const Entries& entries, bool reverse, Budget& budget) {
  // Unlike std::sort, a list's merge sort is safe with keys that have no order, such as NaN.
  std::list<Entries::value_type> sorted(entries.begin(), entries.end());
  sorted.sort([&](const auto& a, const auto& b) {
    return !equal(a.first, b.first, budget) && less((reverse ? b : a).first, (reverse ? a : b).first, budget);
  });
  return {sorted.begin(), sorted.end()};
}

Items iterate(const Value& value, Budget& budget) {
  budget.spend(value.extent());
  Items items;
  if (const Sequence* sequence = value.sequence()) {
    items.assign(sequence->items.begin() + static_cast<ptrdiff_t>(sequence->num_taken),
                 sequence->items.end());
    if (sequence->flavor == Flavor::Generator) sequence->num_taken = sequence->items.size();
  } else if (const Mapping* mapping = value.mapping()) {
    for (const auto& entry : mapping->entries) items.push_back(entry.first);
  } else if (value.string()) {
    for (std::string_view rest = *value.string(); !rest.empty();) {
      items.push_back(paid(take_character(rest), budget));
    }
  } else if (!value.is<Value::Undefined>()) {
    reject("cannot loop over ", value.describe());
  }
  return items;
}

Value paid(Value value, Budget& budget) {
  constexpr size_t kAllocationSteps = 3;
  if (value.string()) {
    require_text_fits(value.extent());
    budget.scan(value.extent());
  } else {
    budget.spend(value.extent());
  }
  budget.spend(kAllocationSteps);
  return value;
}

Value paid_like(const Value& model, std::string text, Budget& budget) {
  return paid(model.is_markup() ? Value::markup(std::move(text)) : Value(std::move(text)), budget);
}

}  // namespace shoal::text::jinja
