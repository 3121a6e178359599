#include "shoal/inference/reply_format.h"

#include "shoal/io/data/prompts.h"
#include "shoal/io/grammar/chat.h"

namespace shoal::inference {

grammar::Format reply_format(grammar::Format content, const Json& row, bool as_chat,
                             std::span<const int32_t> prompt, const data::Encoder& encoder) {
  constexpr size_t kTokensOfLastMarker = 32;
  const std::string ending =
      encoder.tokenizer().decode(prompt.last(std::min(prompt.size(), kTokensOfLastMarker)));
  return grammar::whole_reply(std::move(content),
                              data::is_chat(row, as_chat) ? &encoder.chat_template() : nullptr, ending);
}

}  // namespace shoal::inference
