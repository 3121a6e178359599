#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::hub {

// One value of a pickle. Nodes may share parts, and may form cycles.
struct Node {
  enum class Kind {
    None,
    Integer,  // Booleans too.
    Real,
    Text,      // Bytes too.
    Sequence,  // A list, tuple or set.
    Dict,
    Name,       // Of a class or function: the items are its module and its name.
    Call,       // What Python would get by calling `callee` with `arguments`.
    Reference,  // To something outside the pickle, which `arguments` describes.
    Opaque,     // An integer beyond 64 bits.
  };

  Kind kind = Kind::None;
  int64_t integer = 0;
  double real = 0;
  std::string_view text;
  std::vector<const Node*> items;  // Of a dict, or a call that makes one: keys and values in turn.
  const Node* callee = nullptr;
  const Node* arguments = nullptr;
  const Node* attributes = nullptr;
};

// Reads a pickle of protocol 2 to 5 as data. Nothing is imported or called: a call is only recorded. Nothing
// recurses or is copied either, so no depth of nesting and no amount of sharing can exhaust memory.
class Pickle {
 public:
  // `source` names the bytes in an InputError.
  Pickle(std::string bytes, const std::string& source);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Node& root() const { return *root_; }

  // How many of the bytes the pickle takes. Any others are ignored.
  int64_t length() const { return length_; }

 private:
  std::string bytes_;
  std::deque<Node> nodes_;
  const Node* root_;
  int64_t length_;
};

}  // namespace shoal::hub
