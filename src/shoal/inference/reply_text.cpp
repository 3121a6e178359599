#include "shoal/inference/reply_text.h"

#include <algorithm>

namespace shoal::inference {

std::string without_special(std::string_view text, const std::vector<bool>& special) {
  std::string plain;
  for (size_t at = 0; at < text.size(); ++at) {
    if (!special[at]) plain += text[at];
  }
  return plain;
}

std::vector<bool> ReplyText::take_special(size_t count) {
  special_.resize(std::max(special_.size(), count));  // Pending text is never special.
  const auto end = special_.begin() + static_cast<ptrdiff_t>(count);
  std::vector<bool> taken(special_.begin(), end);
  special_.erase(special_.begin(), end);
  return taken;
}

bool ReplyText::could_begin_stop(std::string_view ending) const {
  return std::ranges::any_of(stop_strings_,
                             [&](const std::string& stop) { return stop.starts_with(ending); });
}

std::string ReplyText::push(int32_t token, bool is_special, const StopCheck& may_stop) {
  // A special token also flushes the detokenizer's pending text, which must not be marked as special.
  const size_t earlier = is_special ? detokenizer_.pending().size() : 0;
  const std::string settled = detokenizer_.push(token);
  for (size_t at = 0; at < settled.size(); ++at) special_.push_back(is_special && at >= earlier);
  held_ += settled;
  // The search includes pending text, because stopping here would flush it.
  const std::string text = rest();
  if (exempt_tokens_-- > 0) exempt_bytes_ = text.size();
  size_t first_stop = std::string::npos;
  for (const std::string& stop : stop_strings_) {
    const size_t earliest = exempt_bytes_ - std::min(exempt_bytes_, stop.size() - 1);
    size_t at = text.find(stop, earliest);
    while (at < first_stop && !may_stop(std::string_view(text).substr(at))) at = text.find(stop, at + 1);
    first_stop = std::min(first_stop, at);
  }
  stopped_ = first_stop != std::string::npos;
  if (stopped_) return text.substr(0, first_stop);

  size_t safe = 0;
  while (safe < held_.size() && !could_begin_stop(std::string_view(held_).substr(safe))) ++safe;
  held_.erase(0, safe);
  exempt_bytes_ -= std::min(exempt_bytes_, safe);
  return text.substr(0, safe);
}

}  // namespace shoal::inference
