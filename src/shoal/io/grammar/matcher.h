#pragma once

#include <span>

#include "shoal/io/grammar/compiler.h"
#include "shoal/io/grammar/xgrammar.h"

namespace shoal::grammar {

// Follows one reply through its grammar.
class Matcher {
 public:
  // The end tokens are allowed where the grammar is complete, and nowhere else.
  Matcher(const Grammar& grammar, std::vector<int64_t> end_tokens);

  // Bit `token % 32` of word `token / 32` says whether the token may come next.
  std::span<const uint32_t> allowed() const { return mask_; }

  // Takes an allowed token that is not an end token.
  void accept(int32_t token);

  // Whether the text so far is complete.
  bool is_complete() const { return is_complete_; }

  // If no token is allowed and the text is not complete, the grammar has a dead end or is too ambiguous to
  // follow.
  bool allows_any() const;

  // Whether the text ends with these bytes, and would be complete without them.
  bool is_complete_before(std::string_view ending, const text::Tokenizer& tokenizer);

 private:
  // Runs `work` within the allowance. If that fails, nothing is allowed any more.
  void attempt(const std::function<void()>& work);
  void find_allowed();

  std::optional<Parser> parser_;
  std::vector<int64_t> end_tokens_;
  int64_t allowance_;  // In a Budget's steps.
  std::vector<int32_t> tokens_;
  std::vector<uint32_t> mask_;
  bool is_complete_ = false;
};

}  // namespace shoal::grammar
