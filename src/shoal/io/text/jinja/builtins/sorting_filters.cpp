// The filters that compare items, by a key that ignores case unless they are told otherwise.

#include <algorithm>

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/operators.h"

namespace shoal::text::jinja {
namespace {

Value comparable(Value key, bool case_sensitive, Call& call) {
  return key.string() && !case_sensitive ? invoke_string_method("lower", key, {}, call.runtime)
                                         : std::move(key);
}

// Pairs each item with its key.
Entries with_keys(const Items& items, const Value& path, bool case_sensitive, Call& call,
                  const Value* fallback = nullptr) {
  call.budget.spend(2 * items.size());
  Entries keyed;
  for (const Value& item : items) {
    keyed.emplace_back(comparable(follow(item, path, call.budget, fallback), case_sensitive, call), item);
  }
  return keyed;
}

// For filters whose parameters are case_sensitive and attribute.
Entries subject_with_keys(Call& call) {
  return with_keys(iterate(call.subject, call.budget), call.value_or_none(1), call.flag(0), call);
}

Value sorted(const Entries& keyed, bool reverse, Budget& budget) {
  Items items;
  for (auto& entry : sorted_by_key(keyed, reverse, budget)) items.push_back(std::move(entry.second));
  return items;
}

Value sort(Call& call) {
  const Value attribute = call.value_or_none(2);
  const Items paths = attribute.string()
                          ? invoke_string_method("split", attribute, {","}, call.runtime).sequence()->items
                          : Items{attribute};
  Entries keyed;
  for (const Value& item : iterate(call.subject, call.budget)) {
    Items keys;
    for (const Value& path : paths)
      keys.push_back(comparable(follow(item, path, call.budget), call.flag(1), call));
    keyed.emplace_back(paid(std::move(keys), call.budget), item);
  }
  return sorted(keyed, call.flag(0), call.budget);
}

Value dictsort(Call& call) {
  const std::string_view by = call.text_or(1, "key");
  require(by == "key" || by == "value", "'dictsort' sorts by 'key' or by 'value'");
  const Value position = int64_t{by == "key" ? 0 : 1};
  return sorted(with_keys(pairs_of(call.subject, call.budget), position, call.flag(0), call), call.flag(2),
                call.budget);
}

Value unique(Call& call) {
  Entries seen;
  Items kept;
  for (const auto& [key, item] : subject_with_keys(call)) {
    if (find_entry(seen, key, call.budget)) continue;
    seen.emplace_back(key, item);
    kept.push_back(item);
  }
  return {std::move(kept), Flavor::Generator};
}

template <bool Greatest>
Value extreme(Call& call) {
  const Entries keyed = subject_with_keys(call);
  const auto best = std::ranges::min_element(keyed, [&](const auto& a, const auto& b) {
    return less((Greatest ? b : a).first, (Greatest ? a : b).first, call.budget);
  });
  return best == keyed.end() ? Value() : best->second;
}

Value groupby(Call& call) {
  const Value* fallback = call.has(1) ? &call[1] : nullptr;
  const Entries keyed =
      sorted_by_key(with_keys(iterate(call.subject, call.budget), call[0], call.flag(2), call, fallback),
                    /*reverse=*/false, call.budget);
  Items groups;
  for (auto next = keyed.begin(); next != keyed.end();) {
    const auto& [key, first] = *next++;
    Items members = {first};
    while (next != keyed.end() && equal(next->first, key, call.budget)) members.push_back(next++->second);
    groups.push_back(
        paid(Value::group(follow(first, call[0], call.budget, fallback), std::move(members)), call.budget));
  }
  return groups;
}

constexpr Builtin kSortingFilters[] = {
    {"dictsort", dictsort, {"case_sensitive", "by", "reverse"}},
    {"groupby", groupby, {"attribute", "default", "case_sensitive"}, 1},
    {"max", extreme<true>, {"case_sensitive", "attribute"}},
    {"min", extreme<false>, {"case_sensitive", "attribute"}},
    {"sort", sort, {"reverse", "case_sensitive", "attribute"}},
    {"unique", unique, {"case_sensitive", "attribute"}},
};

}  // namespace

Table sorting_filters() { return kSortingFilters; }

}  // namespace shoal::text::jinja
