#pragma once

#include <span>
#include <string>
#include <vector>

#include "shoal/io/text/tokenizer.h"

namespace shoal::text {

// Decodes generated tokens incrementally, for streaming. The results of push() followed by the pending text
// equal decode() of all the tokens, except that they continue a prompt and so keep their leading space.
class Detokenizer {
 public:
  Detokenizer(Tokenizer tokenizer, std::span<const int32_t> prompt);

  // Adds a token, and returns the new text that no later token can change: whole characters, or nothing.
  std::string push(int32_t id);

  // The text of the tokens that push() is still holding back.
  std::string pending() const;

 private:
  void start_after(int32_t id);

  Tokenizer tokenizer_;
  // The last emitted token, then the pending ones. It is kept because decoders treat a first token specially.
  std::vector<int32_t> window_;
  size_t emitted_bytes_ = 0;  // The length of that first token's text.
};

}  // namespace shoal::text
