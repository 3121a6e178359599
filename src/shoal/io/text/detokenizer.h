#pragma once

#include <span>
#include <string>
#include <vector>

#include "shoal/io/text/tokenizer.h"

namespace shoal::text {

// Decodes tokens as they arrive. The pieces and the unsettled rest together are always what decode() gives
// for all of them, except that they continue a prompt and so keep their leading space.
class Detokenizer {
 public:
  Detokenizer(Tokenizer tokenizer, std::span<const int32_t> prompt);

  // The text that no later token can change. It holds whole characters, and may be empty.
  std::string push(int32_t id);

  // What the remaining tokens give if no more follow.
  std::string unsettled() const;

 private:
  void start_after(int32_t id);

  Tokenizer tokenizer_;
  // Decoders treat a text's first token specially, so the last settled one stays ahead of the unsettled.
  std::vector<int32_t> window_;
  size_t settled_bytes_ = 0;  // Of the window's text.
};

}  // namespace shoal::text
