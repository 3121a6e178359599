#pragma once

#include "shoal/core/json.h"

namespace shoal::serve {

// What a request's "tools" and "tool_choice" ask for.
struct ToolChoice {
  Json tools;    // Those that the prompt lists. Null if there are none, or if none may be called.
  Json allowed;  // Those of them that the model may call.
  bool is_forced = false;
  bool allows_several = true;

  bool are_all_strict() const;

  // Whether the model needs a grammar to keep to it.
  bool needs_grammar() const;
};

// Both values are in the form of /v1/chat/completions, or null.
ToolChoice read_tool_choice(Json tools, const Json& choice, bool allows_several);

}  // namespace shoal::serve
