#include "shoal/io/text/jinja/access.h"

#include <algorithm>
#include <charconv>

#include "shoal/io/text/jinja/builtins.h"
#include "shoal/io/text/jinja/loop.h"
#include "shoal/io/text/jinja/syntax.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::jinja {
namespace {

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
