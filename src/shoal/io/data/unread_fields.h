#pragma once

#include <span>
#include <string_view>

#include "shoal/core/json.h"

// Most fields that a row's format does not read are metadata, such as its source. These checks reject those
// that change the row's meaning, because training without them would teach something else.
namespace shoal::data {

bool is_preference_field(std::string_view name);

// Rejects a row with a chosen and a rejected reply, as for DPO.
void refuse_preference_pair(const Json& row);

// Rejects a row that labels its reply as good or bad, as for KTO.
void refuse_kto_label(const Json& row);

// Rejects a row or message with images, audio or video.
void refuse_media(const Json& object);

// Rejects a row with a loss weight other than 1.
void refuse_row_weight(const Json& row);

// Rejects a row with any of the named fields, unless the field's text also occurs in the model's, `shown`.
void refuse_unseen(const Json& row, std::span<const std::string_view> names, const Json& shown);

}  // namespace shoal::data
