#pragma once

#include "shoal/frontends/serve/body.h"

// Translates the fields of a request to /v1/responses into the forms that the chat protocol has for them.
// Each function throws an ApiError that names the field if it asks for something unsupported.
namespace shoal::serve::responses_api {

// From "instructions" and "input".
Json read_input(const Body& body);

// These return null if the request leaves the setting out.
Json read_tools(const Body& body);
Json read_tool_choice(const Body& body);
Json read_response_format(const Body& body);   // From "text".
Json read_reasoning_effort(const Body& body);  // From "reasoning".

// From "include".
bool wants_logprobs(const Body& body);

// Refuses the fields that need stored state or a service beside the model, and those of the chat protocol
// that have another name here.
void refuse_foreign_fields(const Body& body);

}  // namespace shoal::serve::responses_api
