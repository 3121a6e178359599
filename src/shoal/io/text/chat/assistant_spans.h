#pragma once

#include <functional>

#include "shoal/io/text/chat_template.h"
#include "shoal/io/text/jinja/evaluator.h"

// Finds the assistant's text in a rendered conversation, which is the part that training computes a loss on.
namespace shoal::text::chat {

// Renders other messages with the same template, tools and variables.
using Renderer = std::function<jinja::Rendering(const jinja::Items& messages, bool add_generation_prompt)>;

// For a template without {% generation %} blocks. Returns the bytes that the model would generate in each
// assistant turn of `rendering`, which is render(messages, false). If they cannot be determined, an
// InputError gives the reason. docs/chat-templates.md describes the method.
ChatTemplate::Marked find_assistant_spans(const jinja::Items& messages, jinja::Rendering rendering,
                                          const Renderer& render, std::string_view eos_token,
                                          const Conventions& conventions);

// For a template with {% generation %} blocks. Returns those blocks without any text that the generation
// prompt supplies, since the model never generates that.
std::vector<jinja::Span> find_marked_spans(const jinja::Items& messages, const jinja::Rendering& rendering,
                                           const Renderer& render);

}  // namespace shoal::text::chat
