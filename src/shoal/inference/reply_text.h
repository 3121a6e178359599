#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shoal/io/text/tokenizer.h"

namespace shoal::inference {

// `text` without the bytes that came from special tokens. `special` says that of each byte.
std::string without_special(std::string_view text, const std::vector<bool>& special);

// Turns a reply's tokens into text for streaming, in chunks of complete characters. The text ends before the
// first stop string, so anything that could begin one is held back until later tokens decide.
class ReplyText {
 public:
  // A stop string that ends within the first `exempt_tokens` is ordinary text.
  ReplyText(text::Detokenizer detokenizer, std::vector<std::string> stop_strings, int64_t exempt_tokens)
      : detokenizer_(std::move(detokenizer)),
        stop_strings_(std::move(stop_strings)),
        exempt_tokens_(exempt_tokens) {}

  // Given the text that a stop string would cut off, says whether the reply may end before it.
  using StopCheck = std::function<bool(std::string_view)>;

  // Returns the next chunk of text, which may be empty.
  std::string push(int32_t token, bool is_special, const StopCheck& may_stop);
  bool has_stopped() const { return stopped_; }

  // The text that is still held back, to send when the reply ends.
  std::string rest() const { return stopped_ ? "" : held_ + detokenizer_.pending(); }

  // For each of the next `count` bytes of text, whether it came from a special token.
  std::vector<bool> take_special(size_t count);

 private:
  bool could_begin_stop(std::string_view ending) const;

  text::Detokenizer detokenizer_;
  std::vector<std::string> stop_strings_;
  int64_t exempt_tokens_;  // How many exempt tokens remain.
  std::string held_;
  size_t exempt_bytes_ = 0;    // At the start of rest().
  std::vector<bool> special_;  // For the decoded bytes that take_special() has not yet returned.
  bool stopped_ = false;
};

}  // namespace shoal::inference
