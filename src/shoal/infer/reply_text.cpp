#include "shoal/infer/reply_text.h"

#include <algorithm>

namespace shoal::infer {

bool ReplyText::could_begin_stop(std::string_view ending) const {
  return std::ranges::any_of(stop_strings_,
                             [&](const std::string& stop) { return stop.starts_with(ending); });
}

std::string ReplyText::push(int32_t token) {
  held_ += detokenizer_.push(token);
  // Unsettled text counts, since stopping here settles it.
  const std::string text = rest();
  size_t first_stop = std::string::npos;
  for (const std::string& stop : stop_strings_) first_stop = std::min(first_stop, text.find(stop));
  stopped_ = first_stop != std::string::npos;
  if (stopped_) return text.substr(0, first_stop);

  size_t safe = 0;
  while (safe < held_.size() && !could_begin_stop(std::string_view(held_).substr(safe))) ++safe;
  held_.erase(0, safe);
  return text.substr(0, safe);
}

}  // namespace shoal::infer
