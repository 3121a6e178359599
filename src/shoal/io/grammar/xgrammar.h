#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

// All that Shoal uses of xgrammar. Its errors are InputErrors, and its work counts against the thread's
// Budget.
namespace shoal::grammar {

struct Vocabulary;
struct Grammar;

// Takes the bytes of each token. One that has none is never allowed.
std::shared_ptr<const Vocabulary> index_vocabulary(const std::vector<std::string>& tokens);

// These three take EBNF. Each does the work of the one before it, and more.
void parse_rules(const std::string& rules, const std::string& root);
void build_automata(const std::string& rules);
std::shared_ptr<const Grammar> compute_masks(const std::string& rules, const Vocabulary& vocabulary);

int64_t memory_of(const Grammar& grammar);

// An Earley parser of one text. After an exception, it can only be destroyed.
class Parser {
 public:
  explicit Parser(const Grammar& grammar);
  Parser(Parser&&) noexcept;
  Parser& operator=(Parser&&) noexcept;
  ~Parser();

  // Sets bit `token % 32` of word `token / 32` for each token that may come next, and clears the others.
  void fill(std::vector<uint32_t>& mask);

  // Each returns false, and changes nothing, if the grammar does not allow it.
  bool accept(int32_t token);
  bool accept(const std::string& bytes);

  // Takes back that many accepted tokens or strings.
  void roll_back(int count);

  bool is_complete() const;

  // The bytes that it keeps for the positions of the text, and for the rules that it has entered.
  int64_t memory() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shoal::grammar
