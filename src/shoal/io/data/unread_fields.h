#pragma once

#include <span>
#include <string_view>

#include "shoal/core/json.h"

// Most fields beside those of a row's format are notes, such as its source. These checks reject the ones that
// change what the row means, because training it without them would teach something else.
namespace shoal::data {

bool is_preference_field(std::string_view name);

// A better and a worse reply, as for DPO.
void refuse_preference_pair(const Json& row);

// A verdict on the one reply, as for KTO.
void refuse_verdict(const Json& row);

// Images, sound and video, in a row or a message.
void refuse_media(const Json& object);

// A weight of the whole row, other than 1.
void refuse_row_weight(const Json& row);

// Any of the named fields, unless the text that the model gets, which is in `shown`, repeats it.
void refuse_unseen(const Json& row, std::span<const std::string_view> names, const Json& shown);

}  // namespace shoal::data
