#include "shoal/io/text/detokenizer.h"

#include <algorithm>

namespace shoal::text {

Detokenizer::Detokenizer(Tokenizer tokenizer, std::span<const int32_t> prompt)
    : tokenizer_(std::move(tokenizer)) {
  const auto stable = std::find_if(prompt.rbegin(), prompt.rend(), [&](int32_t id) {
    return tokenizer_.has_token(id) && tokenizer_.is_stable({&id, 1});
  });
  if (stable != prompt.rend()) start_after(*stable);
}

void Detokenizer::start_after(int32_t id) {
  window_ = {id};
  emitted_bytes_ = tokenizer_.decode(window_).size();
}

std::string Detokenizer::push(int32_t id) {
  if (!tokenizer_.has_token(id)) return "";
  window_.push_back(id);
  if (!tokenizer_.is_stable(window_)) return "";
  std::string piece = pending();
  start_after(id);
  return piece;
}

std::string Detokenizer::pending() const { return tokenizer_.decode(window_).erase(0, emitted_bytes_); }

}  // namespace shoal::text
