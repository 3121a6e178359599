#pragma once

#include "shoal/io/text/chat/formats.h"
#include "shoal/io/text/jinja/value.h"

// Changes a conversation to fit a template's conventions, so that a reply which a client sends back, or a row
// in OpenAI's form, renders as the model writes it. The messages are those of prepare_messages().
namespace shoal::text::chat {

// Every message keeps its place.
void fit_messages(jinja::Items& messages, const Conventions& conventions);

jinja::Value fit_tools(const jinja::Value& tools, const Conventions& conventions);

// Adds the list of tools to the system message, which is made if there is none.
void describe_tools(jinja::Items& messages, const jinja::Value& tools, const ToolCallFormat& format);

// For a template with no known format of calls. Writes the tools, the calls and their results into the
// content of messages whose roles every template takes, in the form of kFallbackCalls.
jinja::Items with_tools_in_content(const jinja::Items& messages, const jinja::Value& tools);

// Splits each message that the template cannot print whole and in order.
jinja::Items split_messages(jinja::Items messages, const Conventions& conventions);

}  // namespace shoal::text::chat
