#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "shoal/io/grammar/format.h"
#include "shoal/io/text/tokenizer.h"

namespace shoal::grammar {

// A format compiled for one vocabulary. It never changes, so any number of replies may share it.
struct Grammar;
using GrammarPtr = std::shared_ptr<const Grammar>;

// Compiles formats for one model, and keeps the latest. Any number of threads may use it at once.
class Compiler {
 public:
  // This is cheap, since the vocabulary is prepared on first use. `vocabulary_size` counts the logits.
  Compiler(std::optional<text::Tokenizer> tokenizer, int64_t vocabulary_size);

  // It runs on the caller's thread, and may take seconds. A format that is malformed, cannot be enforced or
  // is beyond a limit is an InputError, which starts with the part's name. `poll` is called every few
  // milliseconds, and may throw to abandon the work.
  // Only calls with the same `cache_salt` share a grammar, since a quick answer reveals that it was cached.
  GrammarPtr compile(const Format& format, const std::function<void()>& poll = {},
                     std::string_view cache_salt = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace shoal::grammar
