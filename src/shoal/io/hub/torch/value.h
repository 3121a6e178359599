#pragma once

#include <optional>
#include <utility>

#include "shoal/io/hub/torch/pickle.h"

namespace shoal::hub {

// A pickle's node together with its path, so that asking for the wrong type throws an InputError that names
// the place. The pickle must outlive it.
class Value {
 public:
  // `remedy` ends every such error.
  Value(const Node& node, std::string place, const char* remedy)
      : node_(&node), place_(std::move(place)), remedy_(remedy) {}

  bool is(Node::Kind kind) const { return node_->kind == kind; }

  // Returns a dict's value or an object's attribute. The result is empty if the key is absent or None, or if
  // this is neither a dict nor an object.
  std::optional<Value> find(std::string_view key) const;
  Value operator[](std::string_view key) const;

  // A dict's keys, with integers in decimal, and its values.
  std::vector<std::pair<std::string, Value>> entries() const;

  std::vector<Value> items() const;
  Value item(size_t index) const;
  size_t size() const { return node_->items.size(); }

  int64_t integer() const;
  int64_t count() const;  // Not negative, and small enough that sums of counts cannot overflow.
  double real() const;
  std::string text() const;

  // The name of this class or function, or of the one that this node calls, such as "torch.Size". It is empty
  // for other nodes.
  std::string name() const;

  // The arguments of a call or a reference.
  Value arguments() const;

  // Unless `condition` holds, rejects this value for not being `wanted`.
  void expect(bool condition, std::string_view wanted) const;

 private:
  Value child(const Node& node, std::string_view key) const;

  const Node* node_;
  std::string place_;
  const char* remedy_;
};

inline constexpr int64_t kMaxCount = int64_t{1} << 40;

}  // namespace shoal::hub
