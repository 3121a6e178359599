#pragma once

#include "shoal/frontends/serve/body.h"

// Each throws an ApiError for a field that asks for something that the server would not do. A value that asks
// for nothing passes, since clients send their defaults.
namespace shoal::serve {

void refuse_unsupported_fields(const Body& body);

// For a completion, which has no template and no tools.
void refuse_chat_fields(const Body& body);

}  // namespace shoal::serve
