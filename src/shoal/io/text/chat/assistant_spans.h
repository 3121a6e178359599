#pragma once

#include <functional>

#include "shoal/io/text/jinja/evaluator.h"

namespace shoal::text::chat {

// Renders other messages with the same template, tools and variables.
using Renderer = std::function<jinja::Rendering(const jinja::Items& messages, bool add_generation_prompt)>;

// What the model would generate in each assistant turn of `rendering`, which is render(messages, false).
// Where that cannot be established, the InputError gives the reason. docs/chat-templates.md has the method.
std::vector<jinja::Span> find_assistant_spans(const jinja::Items& messages, const jinja::Rendering& rendering,
                                              const Renderer& render, std::string_view eos_token);

}  // namespace shoal::text::chat
