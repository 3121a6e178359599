#pragma once

#include <map>
#include <string>

#include "shoal/frontends/serve/http.h"

namespace shoal::serve {

// The files of the chat page, by their paths. They hold nothing of the model or of any client, so they need
// no key. With `needs_key`, the page asks for one before its first request.
std::map<std::string, HttpResponse> chat_page_files(bool needs_key);

}  // namespace shoal::serve
