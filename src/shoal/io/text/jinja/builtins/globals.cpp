// The functions that any template can call, as transformers defines them.

#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/print.h"

namespace shoal::text::jinja {
namespace {

Entries entries_from_arguments(Call& call) {
  require(call.rest.positional.empty(), "a mapping is made from at most one argument without a name");
  Entries entries;
  if (call.bound[0] && call[0].mapping()) {
    entries = call[0].mapping()->entries;
  } else if (call.bound[0]) {
    if (call[0].is<Value::Undefined>()) reject("cannot make a mapping from ", call[0].describe());
    for (const Value& pair : iterate(call[0], call.budget)) {
      const Items parts = iterate(pair, call.budget);
      require(parts.size() == 2, "a mapping is made from another, or from pairs");
      set_entry(entries, parts[0], parts[1], call.budget);
    }
  }
  call.budget.spend(2 * entries.size() + 1);
  for (const auto& [name, value] : call.rest.named) set_entry(entries, name, value, call.budget);
  return entries;
}

Value make_namespace(Call& call) {
  return &call.runtime.namespaces.emplace_back(Namespace{entries_from_arguments(call)});
}

Cycler* new_cycler(Items items, Call& call) {
  call.budget.spend(3 + items.size());
  return &call.runtime.cyclers.emplace_back(Cycler{std::move(items)});
}

Value make_cycler(Call& call) {
  require(!call.rest.positional.empty(), "'cycler' needs at least one item");
  return new_cycler(call.rest.positional, call);
}

// A joiner is stored as a cycler over "" and the separator that never advances past the separator.
Value next_joint(Call& call) {
  Cycler& cycler = **call.subject.get<Cycler*>();
  return cycler.items[std::exchange(cycler.position, 1)];
}

Value make_joiner(Call& call) {
  static constexpr Builtin kJoiner = {"joiner", next_joint};
  Cycler* const cycler = new_cycler({"", call.bound[0].value_or(", ")}, call);
  return Value::Method{std::make_shared<const Value>(cycler), &kJoiner};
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
  return paid({std::move(items), Flavor::Range}, call.budget);
}

Value raise_exception(Call& call) {
  reject("the template refuses this input: ", to_text(call[0], call.budget));
}

Value strftime_now(Call& call) {
  // strftime gives 0 for both an empty result and a full buffer; the extra letter tells them apart.
  std::string format = ".";
  call.budget.spend(call[0].extent());
  for (std::string_view rest = call[0].as_string(); !rest.empty();) {
    const std::string_view piece = rest.substr(0, rest[0] == '%' ? 2 : 1);
    rest.remove_prefix(piece.size());
    // Python expands these itself, and transformers gives it a time without a zone.
    if (piece != "%z" && piece != "%Z") format += piece == "%f" ? "000000" : piece;
  }
  std::array<char, 1024> text;
  const size_t size = std::strftime(text.data(), text.size(), format.c_str(), &call.runtime.now);
  require(size > 0, "the result of strftime_now is too long");
  return paid(std::string(text.data() + 1, size - 1), call.budget);
}

constexpr Builtin kGlobals[] = {
    {"cycler", make_cycler, {}, 0, true},
    {"dict", [](Call& call) { return paid(entries_from_arguments(call), call.budget); }, {"*"}, 0, true},
    {"joiner", make_joiner, {"sep"}},
    {"lipsum", [](Call& /*call*/) -> Value { unsupported("random text from 'lipsum'"); }, {}, 0, true},
    {"namespace", make_namespace, {"*"}, 0, true},
    {"raise_exception", raise_exception, {"message"}, 1},
    {"range", range, {"start", "stop", "step"}, 1},
    {"strftime_now", strftime_now, {"format"}, 1},
};

}  // namespace

Table global_functions() { return kGlobals; }

}  // namespace shoal::text::jinja
