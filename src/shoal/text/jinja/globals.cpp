// The functions that any template can call, as transformers defines them.

#include "shoal/text/jinja/builtins.h"
#include "shoal/text/jinja/print.h"

namespace shoal::text::jinja {
namespace {

Entries entries_from_arguments(Call& call) {
  Entries entries;
  if (call.has(0)) {
    if (!call[0].mapping()) unsupported("making a mapping from ", call[0].describe());
    entries = call[0].mapping()->entries;
  }
  call.budget.spend(2 * entries.size() + 1);
  for (const auto& [name, value] : call.rest.named) set_entry(entries, name, value, call.budget);
  return entries;
}

Value make_namespace(Call& call) {
  return &call.runtime.namespaces.emplace_back(Namespace{entries_from_arguments(call)});
}

Value range(Call& call) {
  constexpr size_t kMaxRange = 100'000;  // As in Jinja's sandbox.
  const int64_t stop = call[call.has(1) ? 1 : 0].as_integer();
  const int64_t step = call.has(2) ? call[2].as_integer() : 1;
  require(step != 0, "a range's step cannot be zero");
  Items items;
  for (int64_t at = call.has(1) ? call[0].as_integer() : 0; step > 0 ? at < stop : at > stop;) {
    require(items.size() < kMaxRange, "a range has more than ", kMaxRange, " items");
    items.emplace_back(at);
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return paid(std::move(items), call.budget);
}

Value raise_exception(Call& call) {
  reject("the template refuses this input: ", to_text(call[0], call.budget));
}

Value strftime_now(Call& call) {
  // strftime gives 0 for both an empty result and a full buffer; the extra letter tells them apart.
  const std::string format = "." + call[0].as_string();
  call.budget.spend(format.size());
  std::array<char, 1024> text;
  const size_t size = std::strftime(text.data(), text.size(), format.c_str(), &call.runtime.now);
  require(size > 0, "the result of strftime_now is too long");
  return paid(std::string(text.data() + 1, size - 1), call.budget);
}

constexpr Builtin kGlobals[] = {
    {"dict", [](Call& call) { return paid(entries_from_arguments(call), call.budget); }, {"*"}, 0, true},
    {"namespace", make_namespace, {"*"}, 0, true},
    {"raise_exception", raise_exception, {"message"}, 1},
    {"range", range, {"start", "stop", "step"}, 1},
    {"strftime_now", strftime_now, {"format"}, 1},
};

}  // namespace

const Builtin* find_global(std::string_view name) { return find_builtin(kGlobals, name); }

}  // namespace shoal::text::jinja
