// The filters that pick, test, join and cut up items.

#include <algorithm>
#include <random>

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/loop.h"
#include "shoal/io/text/jinja/operators.h"
#include "shoal/io/text/jinja/print.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

Value generator(Items items, Budget& budget) { return paid({std::move(items), Flavor::Generator}, budget); }

Value fall_back(Call& call) {
  const bool is_missing = call.subject.is<Value::Undefined>() || (call.flag(1) && !call.subject.truthy());
  return is_missing ? call.bound[0].value_or("") : call.subject;
}

Value attribute_filter(Call& call) {
  return own_attribute(call.subject, call[0], call.budget).value_or(Value());
}

Value item_at(Call& call, int64_t index) {
  return subscript_of(call.subject.is_indexable() ? call.subject : iterate(call.subject, call.budget), index,
                      call.budget);
}

Value first_item(Call& call) {
  if (call.subject.string() && call.subject.truthy())
    return paid(first_character(*call.subject.string()), call.budget);
  if (!call.subject.has_flavor(Flavor::Generator)) return item_at(call, 0);
  const Sequence& source = *call.subject.sequence();
  return source.num_taken < source.items.size() ? source.items[source.num_taken++] : Value();
}

// A conversation is rendered several times and on several ranks, and must give the same text each time.
Value random_item(Call& call) {
  const int64_t size = length_of(call).as_integer();
  if (size == 0) return {};
  std::seed_seq mixer{call.runtime.num_random_choices++};
  uint32_t number = 0;
  mixer.generate(&number, &number + 1);
  return item_at(call, number % size);
}

Value reverse(Call& call) {
  if (call.subject.string())
    return slice_of(call.subject, Value::None{}, Value::None{}, int64_t{-1}, call.budget);
  Items reversed = iterate(call.subject, call.budget);
  std::ranges::reverse(reversed);
  return {std::move(reversed), call.subject.has_flavor(Flavor::Generator) ? Flavor::List : Flavor::Generator};
}

Value items_filter(Call& call) {
  return generator(call.subject.is<Value::Undefined>() ? Items{} : pairs_of(call.subject, call.budget),
                   call.budget);
}

Value join_filter(Call& call) {
  Items items = iterate(call.subject, call.budget);
  for (Value& item : items) item = stringify(follow(item, call.value_or_none(1), call.budget), call.budget);
  const Value separator = call.bound[0].value_or("");
  const bool escapes =
      call.runtime.autoescape && (separator.is_markup() || std::ranges::any_of(items, &Value::is_markup));
  return invoke_string_method("join",
                              escapes ? escape(separator, call.budget) : to_text(separator, call.budget),
                              {Value(std::move(items))}, call.runtime);
}

Value sum(Call& call) {
  Value total = call.bound[1].value_or(int64_t{0});
  for (const Value& item : iterate(call.subject, call.budget)) {
    total = operate(Operator::Add, total, follow(item, call.value_or_none(0), call.budget), call.budget);
  }
  return total;
}

// The subject's items. Like Jinja's `map` and `select`, this takes none as empty.
Items items_or_nothing(Call& call) {
  return call.subject.truthy() ? iterate(call.subject, call.budget) : Items{};
}

const Builtin& known(const Builtin* (*find)(std::string_view), std::string_view kind, const Value& name) {
  const Builtin* builtin = find(name.as_string());
  if (!builtin) reject(no_such(kind, name.as_string()));
  return *builtin;
}

Value map(Call& call) {
  const Value* path = find_entry(call.rest.named, std::string_view("attribute"));
  const Value* fallback = find_entry(call.rest.named, std::string_view("default"));
  require(call.has(0) || (path && call.rest.named.size() == (fallback ? 2 : 1)),
          "'map' takes a filter, or else 'attribute' and 'default'");
  if (fallback && fallback->is<Value::None>()) fallback = nullptr;
  Items items = items_or_nothing(call);
  const Builtin* filter = call.has(0) && !items.empty() ? &known(find_filter, "filter", call[0]) : nullptr;
  for (Value& item : items) {
    item =
        filter ? invoke(*filter, item, call.rest, call.runtime) : follow(item, *path, call.budget, fallback);
  }
  return {std::move(items), Flavor::Generator};
}

template <bool Keep, bool ByAttribute>
Value select(Call& call) {
  constexpr size_t kTest = ByAttribute ? 1 : 0;
  Items items = items_or_nothing(call);
  const Builtin* test = call.has(kTest) && !items.empty() ? &known(find_test, "test", call[kTest]) : nullptr;
  std::erase_if(items, [&](const Value& item) {
    const Value tested = ByAttribute ? follow(item, call[0], call.budget) : item;
    return (test ? invoke(*test, tested, call.rest, call.runtime) : tested).truthy() != Keep;
  });
  return {std::move(items), Flavor::Generator};
}

// Cuts the items into parts of `size`.
Value batch(Call& call) {
  const int64_t size = call[0].as_integer();
  require(size > 0, "a batch must hold at least one item");
  const Items items = iterate(call.subject, call.budget);
  Items parts;
  for (auto next = items.begin(); next != items.end();) {
    const auto begin = std::exchange(next, next + std::min(size, items.end() - next));
    Items part(begin, next);
    if (call.has(1)) {
      call.budget.spend(size);
      part.resize(size, call[1]);
    }
    parts.push_back(paid(std::move(part), call.budget));
  }
  return generator(std::move(parts), call.budget);
}

// Cuts the items into `count` parts, the longer ones first.
Value slice(Call& call) {
  const int64_t count = call[0].as_integer();
  require(count != 0, "cannot cut a list into 0 slices");
  call.budget.spend(std::max<int64_t>(count, 0));
  const Items items = iterate(call.subject, call.budget);
  Items parts;
  auto next = items.begin();
  for (int64_t index = 0; index < count; ++index) {
    const bool is_longer = index < std::ssize(items) % count;
    const auto begin = std::exchange(next, next + std::ssize(items) / count + (is_longer ? 1 : 0));
    Items part(begin, next);
    if (call.has(1) && !is_longer) part.push_back(call[1]);
    parts.push_back(paid(std::move(part), call.budget));
  }
  return generator(std::move(parts), call.budget);
}

constexpr Builtin kSequenceFilters[] = {
    {"attr", attribute_filter, {"name"}, 1},
    {"batch", batch, {"linecount", "fill_with"}, 1},
    {"count", length_of},
    {"d", fall_back, {"default_value", "boolean"}},
    {"default", fall_back, {"default_value", "boolean"}},
    {"first", first_item},
    {"items", items_filter},
    {"join", join_filter, {"d", "attribute"}},
    {"last", [](Call& call) { return item_at(call, -1); }},
    {"length", length_of},
    {"list", [](Call& call) { return Value(iterate(call.subject, call.budget)); }},
    {"map", map, {"filter"}, 0, true},
    {"random", random_item},
    {"reject", select<false, false>, {"test"}, 0, true},
    {"rejectattr", select<false, true>, {"attribute", "test"}, 1, true},
    {"reverse", reverse},
    {"select", select<true, false>, {"test"}, 0, true},
    {"selectattr", select<true, true>, {"attribute", "test"}, 1, true},
    {"slice", slice, {"slices", "fill_with"}, 1},
    {"sum", sum, {"attribute", "start"}},
};

}  // namespace

Value length_of(Call& call) {
  const Value& value = call.subject;
  if (value.is<Loop*>()) return (*value.get<Loop*>())->attribute("length");
  if (!value.is_iterable() || value.has_flavor(Flavor::Generator)) reject(value.describe(), " has no length");
  if (!value.string()) return static_cast<int64_t>(value.extent());
  call.budget.scan(value.extent());
  return static_cast<int64_t>(count_characters(*value.string()));
}

Table sequence_filters() { return kSequenceFilters; }

}  // namespace shoal::text::jinja
