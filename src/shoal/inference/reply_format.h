#pragma once

#include "shoal/io/data/encoder.h"
#include "shoal/io/grammar/format.h"

namespace shoal::inference {

// The format of the reply to a row of prompts: any reasoning, and then `content`. `prompt` is the row's
// encoding, as data::encode_prompt() gives it for `as_chat`.
grammar::Format reply_format(grammar::Format content, const Json& row, bool as_chat,
                             std::span<const int32_t> prompt, const data::Encoder& encoder);

}  // namespace shoal::inference
