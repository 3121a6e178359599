#include "shoal/io/hub/torch/value.h"

#include "shoal/core/error.h"

namespace shoal::hub {
namespace {

using Kind = Node::Kind;

// A pickle can repeat a long string at a cost of two bytes each time, so copies are limited to this size.
constexpr size_t kMaxTextBytes = 256;

std::string spell(const Node& node) {
  return node.kind == Kind::Integer ? std::to_string(node.integer)
                                    : std::string(node.text.substr(0, kMaxTextBytes));
}

}  // namespace

std::optional<Value> Value::find(std::string_view key) const {
  for (const Node* holder : {node_, node_->attributes}) {
    if (holder == nullptr || holder->kind == Kind::Sequence) continue;
    for (size_t i = 1; i < holder->items.size(); i += 2) {
      if (holder->items[i]->kind != Kind::None && spell(*holder->items[i - 1]) == key) {
        return child(*holder->items[i], key);
      }
    }
  }
  return std::nullopt;
}

Value Value::operator[](std::string_view key) const {
  std::optional<Value> found = find(key);
  if (!found) expect(false, concat("a dict with the key ", key));
  return std::move(*found);
}

std::vector<std::pair<std::string, Value>> Value::entries() const {
  expect(is(Kind::Dict) || name() == "collections.OrderedDict", "a dict");
  std::vector<std::pair<std::string, Value>> entries;
  for (size_t i = 1; i < node_->items.size(); i += 2) {
    const std::string key = spell(*node_->items[i - 1]);
    entries.emplace_back(key, child(*node_->items[i], key));
  }
  return entries;
}

std::vector<Value> Value::items() const {
  expect(is(Kind::Sequence), "a list");
  std::vector<Value> items;
  items.reserve(node_->items.size());
  for (size_t i = 0; i < node_->items.size(); ++i) items.push_back(item(i));
  return items;
}

Value Value::item(size_t index) const {
  if (!is(Kind::Sequence) || index >= node_->items.size()) {
    expect(false, concat("a list with an item ", index));
  }
  return child(*node_->items[index], std::to_string(index));
}

int64_t Value::integer() const {
  expect(is(Kind::Integer) && -kMaxCount <= node_->integer && node_->integer <= kMaxCount,
         "a plausible integer");
  return node_->integer;
}

int64_t Value::count() const {
  expect(integer() >= 0, "a count");
  return node_->integer;
}

double Value::real() const {
  expect(is(Kind::Real) || is(Kind::Integer), "a number");
  return is(Kind::Real) ? node_->real : static_cast<double>(node_->integer);
}

std::string Value::text() const {
  expect(is(Kind::Text), "text");
  return spell(*node_);
}

std::string Value::name() const {
  const Node& named = is(Kind::Call) ? *node_->callee : *node_;
  return named.kind == Kind::Name ? spell(*named.items[0]) + "." + spell(*named.items[1]) : "";
}

Value Value::arguments() const {
  expect(node_->arguments != nullptr, "an object");
  return {*node_->arguments, place_, remedy_};
}

void Value::expect(bool condition, std::string_view wanted) const {
  if (condition) return;
  reject(place_, " should be ", wanted, name().empty() ? "" : ", not " + name(), "; ", remedy_);
}

Value Value::child(const Node& node, std::string_view key) const {
  return {node, place_ + "[" + std::string(key) + "]", remedy_};
}

}  // namespace shoal::hub
