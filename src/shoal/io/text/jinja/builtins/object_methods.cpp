// The methods of values other than strings. Jinja's sandbox allows none that changes a list or a mapping.

#include <algorithm>
#include <cmath>

#include "shoal/core/strings.h"
#include "shoal/io/text/jinja/builtins/tables.h"
#include "shoal/io/text/jinja/loop.h"
#include "shoal/io/text/tokenizer/unicode.h"

namespace shoal::text::jinja {
namespace {

Value get(Call& call) {
  const Value* found = find_entry(call.subject.mapping()->entries, call[0], call.budget);
  return found ? *found : call.value_or_none(1);
}

template <Flavor Kind>
Value view(Call& call) {
  if (Kind == Flavor::Pairs) return paid({pairs_of(call.subject, call.budget), Kind}, call.budget);
  Items items;
  for (const auto& [key, value] : call.subject.mapping()->entries)
    items.push_back(Kind == Flavor::Keys ? key : value);
  return paid({std::move(items), Kind}, call.budget);
}

Value fromkeys(Call& call) {
  Entries entries;
  for (const Value& key : iterate(call[0], call.budget))
    set_entry(entries, key, call.value_or_none(1), call.budget);
  return paid(std::move(entries), call.budget);
}

// Templates cannot mutate lists or mappings, so a copy can share its contents.
Value copy(Call& call) { return call.subject; }

Value count_equal(Call& call) {
  const auto is_wanted = [&](const Value& item) { return equal(item, call[0], call.budget); };
  return static_cast<int64_t>(std::ranges::count_if(call.subject.sequence()->items, is_wanted));
}

Value index_of(Call& call) {
  const Items& items = call.subject.sequence()->items;
  const int64_t size = std::ssize(items);
  const auto resolve = [&](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
  };
  for (int64_t at = resolve(call.integer_or(1, 0)), end = resolve(call.integer_or(2, size)); at < end; ++at) {
    if (equal(items[at], call[0], call.budget)) return at;
  }
  reject("'index' does not find the item");
}

void require_utf8(Call& call) {
  const std::string encoding = to_lower(call.text_or(0, "utf-8").substr(0, 40));
  if (encoding != "utf-8" && encoding != "utf8") unsupported("an encoding other than UTF-8");
}

// Bytes come only from `encode`, so they are UTF-8, though a slice may have cut a character.
Value decode(Call& call) {
  require_utf8(call);
  std::string bytes;
  for (const Value& byte : iterate(call.subject, call.budget)) bytes += static_cast<char>(byte.as_integer());
  const std::string_view errors = call.text_or(1, "strict");
  std::string text;
  for (size_t at = 0; at < bytes.size();) {
    const Character next = character_at(bytes, at);
    require(next.valid || errors == "ignore" || errors == "replace",
            "cannot decode bytes that are not UTF-8");
    text += next.valid ? bytes.substr(at, next.length) : (errors == "replace" ? "\uFFFD" : "");
    at += next.length;
  }
  return paid(std::move(text), call.budget);
}

Value cycle(Call& call) {
  const Items& items = call.rest.positional;
  require(!items.empty(), "'cycle' needs at least one item");
  return items[(*call.subject.get<Loop*>())->attribute("index0").as_integer() % items.size()];
}

Value changed(Call& call) {
  return (*call.subject.get<Loop*>())->changed(paid(call.rest.positional, call.budget), call.budget);
}

Value next_of_cycler(Call& call) {
  Cycler& cycler = **call.subject.get<Cycler*>();
  return cycler.items[std::exchange(cycler.position, (cycler.position + 1) % cycler.items.size())];
}

Value reset_cycler(Call& call) {
  (*call.subject.get<Cycler*>())->position = 0;
  return Value::None{};
}

constexpr Builtin kFromKeys = {"fromkeys", fromkeys, {"iterable", "value"}, 1};
constexpr Builtin kMappingMethods[] = {
    {"copy", copy},
    kFromKeys,
    {"get", get, {"key", "default"}, 1},
    {"items", view<Flavor::Pairs>},
    {"keys", view<Flavor::Keys>},
    {"values", view<Flavor::Values>},
};

// Tuples and ranges have all but the first.
constexpr Builtin kListMethods[] = {
    {"copy", copy},
    {"count", count_equal, {"value"}, 1},
    {"index", index_of, {"value", "start", "stop"}, 1},
};

constexpr Builtin kBytesMethods[] = {{"decode", decode, {"encoding", "errors"}}};
constexpr Builtin kRealMethods[] = {
    {"is_integer", [](Call& call) { return Value(std::fmod(call.subject.as_real(), 1) == 0); }}};
constexpr Builtin kLoopMethods[] = {{"changed", changed, {}, 0, true}, {"cycle", cycle, {}, 0, true}};
constexpr Builtin kCyclerMethods[] = {{"next", next_of_cycler}, {"reset", reset_cycler}};

}  // namespace

Table methods_of(const Value& object) {
  if (object.mapping()) return kMappingMethods;
  if (object.has_flavor(Flavor::List)) return kListMethods;
  if (object.has_flavor(Flavor::Bytes)) return kBytesMethods;
  if (object.is_indexable()) return Table(kListMethods).subspan(1);
  if (object.is<double>()) return kRealMethods;
  if (object.is<Loop*>()) return kLoopMethods;
  if (object.is<Cycler*>()) return kCyclerMethods;
  if (object.is<const Builtin*>() && (*object.get<const Builtin*>())->name == "dict") return {&kFromKeys, 1};
  return {};
}

Value encode_text(Call& call) {
  require_utf8(call);
  Items bytes;
  for (const unsigned char byte : call.characters()) bytes.emplace_back(int64_t{byte});
  return {std::move(bytes), Flavor::Bytes};
}

Items pairs_of(const Value& mapping, Budget& budget) {
  Items pairs;
  for (const auto& [key, value] : mapping.as_entries())
    pairs.push_back(paid({Items{key, value}, Flavor::Tuple}, budget));
  return pairs;
}

}  // namespace shoal::text::jinja
