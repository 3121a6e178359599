#include "shoal/io/text/detokenizer.h"

#include <algorithm>

namespace shoal::text {

Detokenizer::Detokenizer(Tokenizer tokenizer, std::span<const int32_t> prompt)
    : tokenizer_(std::move(tokenizer)) {
  const auto settled = std::find_if(prompt.rbegin(), prompt.rend(), [&](int32_t id) {
    return tokenizer_.has_token(id) && tokenizer_.is_settled({&id, 1});
  });
  if (settled != prompt.rend()) start_after(*settled);
}

void Detokenizer::start_after(int32_t id) {
  window_ = {id};
  settled_bytes_ = tokenizer_.decode(window_).size();
}

std::string Detokenizer::push(int32_t id) {
  if (!tokenizer_.has_token(id)) return "";
  window_.push_back(id);
  if (!tokenizer_.is_settled(window_)) return "";
  std::string piece = unsettled();
  start_after(id);
  return piece;
}

std::string Detokenizer::unsettled() const { return tokenizer_.decode(window_).erase(0, settled_bytes_); }

}  // namespace shoal::text
