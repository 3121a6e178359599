#pragma once

#include <string>
#include <vector>

#include "shoal/text/detokenizer.h"

namespace shoal::infer {

// The text of a reply, in pieces of whole characters that are never taken back. It ends before the first stop
// string, so whatever could be the start of one is held until that is known.
class ReplyText {
 public:
  ReplyText(text::Detokenizer detokenizer, std::vector<std::string> stop_strings)
      : detokenizer_(std::move(detokenizer)), stop_strings_(std::move(stop_strings)) {}

  // Returns the next piece, which may be empty.
  std::string push(int32_t token);
  bool has_stopped() const { return stopped_; }

  // The last piece: what is still held when the reply ends.
  std::string rest() const { return stopped_ ? "" : held_ + detokenizer_.unsettled(); }

 private:
  bool could_begin_stop(std::string_view ending) const;

  text::Detokenizer detokenizer_;
  std::vector<std::string> stop_strings_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace shoal::infer
