#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Writes xgrammar's EBNF. Every function that returns an expression returns one that can stand in a sequence.
namespace shoal::grammar {

// A reply is shorter than this, so a larger upper bound on a count is no bound.
inline constexpr int64_t kLargestCount = 1 << 30;

// Matches the text, which is UTF-8.
std::string quote(std::string_view text);

std::string any_of(const std::vector<std::string>& alternatives);

// `element` is a literal, a class, a rule's name or a group.
std::string repeated(const std::string& element, int64_t least, std::optional<int64_t> most);

class Rules {
 public:
  // For a rule that refers to itself, take the name first and define it later.
  std::string new_name();
  void define(const std::string& name, std::string_view body);

  // Returns the rule's name. Equal bodies share one rule, and so share its masks.
  std::string add(const std::string& body);

  // The same for a rule whose body needs its own name. `key` tells such rules apart.
  std::string add_once(const std::string& key,
                       const std::function<std::string(const std::string&)>& body_for);

  // Adds a user's GBNF under names of its own, and returns the name of its root.
  std::string add_gbnf(std::string_view source);

  const std::string& text() const { return text_; }

 private:
  void append(std::string_view lines);

  std::string text_;
  std::map<std::string, std::string> names_;  // By body or key.
  int64_t count_ = 0;
};

}  // namespace shoal::grammar
