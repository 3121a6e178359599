// Jinja's filters: `value | name`.

#include <algorithm>
#include <charconv>
#include <cmath>

#include "shoal/text/jinja/builtins.h"
#include "shoal/text/jinja/operators.h"
#include "shoal/text/jinja/print.h"
#include "shoal/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

Value stringify(const Value& value, Budget& budget) {
  return value.string() ? value : paid(to_text(value, budget), budget);
}

// Many filters are a method of the subject's text, with the same arguments.
Value through_method(Call& call, std::string_view name) {
  Arguments arguments;
  for (const std::optional<Value>& argument : call.bound) {
    if (argument) arguments.positional.push_back(*argument);
  }
  return invoke(*find_method(name), stringify(call.subject, call.budget), std::move(arguments), call.runtime);
}

Value replace_filter(Call& call) {
  for (const size_t parameter : {0, 1}) call.bound[parameter] = stringify(call[parameter], call.budget);
  return through_method(call, "replace");
}

Value length(Call& call) {
  const Value& value = call.subject;
  if (value.string()) {
    call.budget.scan(value.extent());
    return static_cast<int64_t>(count_characters(*value.string()));
  }
  const bool is_sized = value.sequence() ? value.sequence()->flavor != Flavor::Generator
                                         : value.mapping() || value.is<Value::Undefined>();
  if (!is_sized) reject(value.describe(), " has no length");
  return static_cast<int64_t>(value.extent());
}

Value fall_back(Call& call) {
  const bool is_missing = call.subject.is<Value::Undefined>() || (call.flag(1) && !call.subject.truthy());
  return is_missing ? call.bound[0].value_or("") : call.subject;
}

std::optional<double> real_in(Call& call) {
  if (call.subject.is_number() || call.subject.is<Value::Undefined>()) return call.subject.as_real();
  if (!call.subject.string()) return std::nullopt;
  call.budget.spend(call.subject.extent());
  std::string_view text = trim(*call.subject.string());
  if (text.starts_with('+')) text.remove_prefix(1);
  double real = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), real);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(real) : std::nullopt;
}

Value to_real(Call& call) {
  const std::optional<double> real = real_in(call);
  return real ? Value(*real) : call.bound[0].value_or(0.0);
}

Value to_integer(Call& call) {
  if (call.subject.is_integral()) return call.subject.as_integer();
  const std::optional<double> real = real_in(call);
  if (!real || !std::isfinite(*real)) return call.bound[0].value_or(int64_t{0});
  if (std::abs(*real) >= 0x1p53) unsupported("'int' of so large a number");
  return static_cast<int64_t>(*real);
}

Value tojson(Call& call) {
  JsonStyle style{.ensure_ascii = call.flag(0), .sort_keys = call.flag(3)};
  if (call.has(1)) {
    style.indent =
        (call[1].string() ? call[1] : operate(Operator::Multiply, " ", call[1], call.budget)).as_string();
    style.item_separator = ",";
  }
  if (call.has(2)) {
    style.item_separator = item_of(call[2], int64_t{0}, call.budget).as_string();
    style.key_separator = item_of(call[2], int64_t{1}, call.budget).as_string();
  }
  call.budget.scan(style.indent.value_or("").size() + style.item_separator.size() +
                   style.key_separator.size());
  return paid(to_json(call.subject, style, call.budget), call.budget);
}

// Follows a path such as "function.name" or "parts.0".
Value follow(Value value, const Value& path, Budget& budget) {
  if (!path.string()) return item_of(value, path, budget);
  for (std::string_view rest = *path.string();;) {
    const std::string_view part = rest.substr(0, rest.find('.'));
    int64_t index = 0;
    const auto [end, error] = std::from_chars(part.data(), part.data() + part.size(), index);
    const bool is_index = error == std::errc() && end == part.data() + part.size();
    value = item_of(value, is_index ? Value(index) : paid(part, budget), budget);
    if (part.size() == rest.size()) return value;
    rest.remove_prefix(part.size() + 1);
  }
}

// The subject's items. Like Jinja's `map` and `select`, this takes none as empty.
Items items_or_nothing(Call& call) {
  return call.subject.truthy() ? iterate(call.subject, call.budget) : Items{};
}

Value join_filter(Call& call) {
  const std::string separator = call.bound[0] ? to_text(call[0], call.budget) : "";
  const Items items = iterate(call.subject, call.budget);
  std::string text;
  for (const Value& item : items) {
    if (&item != items.data()) text += separator;
    print(call.has(1) ? follow(item, call[1], call.budget) : item, text, call.budget);
  }
  return paid(std::move(text), call.budget);
}

Value map(Call& call) {
  const Value* path = find_entry(call.rest.named, std::string_view("attribute"));
  const Value* fallback = find_entry(call.rest.named, std::string_view("default"));
  require(call.has(0) || path, "'map' needs a filter or an attribute");
  const Builtin* filter = call.has(0) ? &filter_named(call[0].as_string()) : nullptr;
  if (filter && filter->name == "map") unsupported("'map' of 'map'");
  Items items = items_or_nothing(call);
  for (Value& item : items) {
    call.budget.spend(call.rest.positional.size() + call.rest.named.size());
    item = filter ? invoke(*filter, item, call.rest, call.runtime) : follow(item, *path, call.budget);
    if (!filter && fallback && item.is<Value::Undefined>()) item = *fallback;
  }
  return {std::move(items), Flavor::Generator};
}

template <bool Keep, bool ByAttribute>
Value select(Call& call) {
  constexpr size_t kTest = ByAttribute ? 1 : 0;
  const Builtin* test = call.has(kTest) ? &test_named(call[kTest].as_string()) : nullptr;
  Items items = items_or_nothing(call);
  std::erase_if(items, [&](const Value& item) {
    const Value tested = ByAttribute ? follow(item, call[0], call.budget) : item;
    return (test ? invoke(*test, tested, call.rest, call.runtime) : tested).truthy() != Keep;
  });
  return {std::move(items), Flavor::Generator};
}

// Pairs each item with what it is sorted or told apart by. `path` may be null.
Entries with_keys(const Items& items, const Value* path, bool case_sensitive, Call& call) {
  Entries keyed;
  for (const Value& item : items) {
    Value key = path ? follow(item, *path, call.budget) : item;
    if (key.string() && !case_sensitive) key = invoke(*find_method("lower"), key, {}, call.runtime);
    keyed.emplace_back(std::move(key), item);
  }
  return keyed;
}

Value sorted(const Entries& keyed, bool reverse, Budget& budget) {
  Items items;
  for (auto& entry : sorted_by_key(keyed, reverse, budget)) items.push_back(std::move(entry.second));
  return items;
}

Value sort(Call& call) {
  const Value* path = call.has(2) ? &call[2] : nullptr;
  if (path && path->string() && path->string()->find(',') != std::string::npos) {
    unsupported("sorting by several attributes");
  }
  return sorted(with_keys(iterate(call.subject, call.budget), path, call.flag(1), call), call.flag(0),
                call.budget);
}

Items pairs_of(Call& call) {
  return iterate(invoke(*find_method("items"), call.subject, {}, call.runtime), call.budget);
}

Value dictsort(Call& call) {
  const std::string by = call.has(1) ? call[1].as_string() : "key";
  require(by == "key" || by == "value", "'dictsort' sorts by 'key' or by 'value'");
  const Value position = int64_t{by == "key" ? 0 : 1};
  return sorted(with_keys(pairs_of(call), &position, call.flag(0), call), call.flag(2), call.budget);
}

Value items(Call& call) {
  return {call.subject.is<Value::Undefined>() ? Items{} : pairs_of(call), Flavor::Generator};
}

Value unique(Call& call) {
  const Value* path = call.has(1) ? &call[1] : nullptr;
  Entries seen;
  Items kept;
  for (const auto& [key, item] : with_keys(iterate(call.subject, call.budget), path, call.flag(0), call)) {
    if (find_entry(seen, key, call.budget)) continue;
    seen.emplace_back(key, item);
    kept.push_back(item);
  }
  return {std::move(kept), Flavor::Generator};
}

Value reverse(Call& call) {
  if (call.subject.string()) {
    return slice_of(call.subject, Value::None{}, Value::None{}, int64_t{-1}, call.budget);
  }
  Items reversed = iterate(call.subject, call.budget);
  std::ranges::reverse(reversed);
  const bool was_generator = call.subject.sequence() && call.subject.sequence()->flavor == Flavor::Generator;
  return {std::move(reversed), was_generator ? Flavor::List : Flavor::Generator};
}

template <int64_t Index>
Value pick(Call& call) {
  return item_of(call.subject.string() ? call.subject : iterate(call.subject, call.budget), Index,
                 call.budget);
}

constexpr Builtin kFilters[] = {
    {"capitalize", [](Call& call) { return through_method(call, "capitalize"); }},
    {"count", length},
    {"d", fall_back, {"default_value", "boolean"}},
    {"default", fall_back, {"default_value", "boolean"}},
    {"dictsort", dictsort, {"case_sensitive", "by", "reverse"}},
    {"first", pick<0>},
    {"float", to_real, {"default"}},
    {"int", to_integer, {"default"}},
    {"items", items},
    {"join", join_filter, {"d", "attribute"}},
    {"last", pick<-1>},
    {"length", length},
    {"list", [](Call& call) { return Value(iterate(call.subject, call.budget)); }},
    {"lower", [](Call& call) { return through_method(call, "lower"); }},
    {"map", map, {"filter"}, 0, true},
    {"reject", select<false, false>, {"test"}, 0, true},
    {"rejectattr", select<false, true>, {"attribute", "test"}, 1, true},
    {"replace", replace_filter, {"old", "new", "count"}, 2},
    {"reverse", reverse},
    {"safe", [](Call& call) { return Value::markup(to_text(call.subject, call.budget)); }},
    {"select", select<true, false>, {"test"}, 0, true},
    {"selectattr", select<true, true>, {"attribute", "test"}, 1, true},
    {"sort", sort, {"reverse", "case_sensitive", "attribute"}},
    {"string", [](Call& call) { return stringify(call.subject, call.budget); }},
    {"tojson", tojson, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", [](Call& call) { return through_method(call, "strip"); }, {"chars"}},
    {"unique", unique, {"case_sensitive", "attribute"}},
    {"upper", [](Call& call) { return through_method(call, "upper"); }},
};

}  // namespace

const Builtin& filter_named(std::string_view name) {
  const Builtin* filter = find_builtin(kFilters, name);
  if (!filter) unsupported("the filter '", name, "'");
  return *filter;
}

}  // namespace shoal::text::jinja
