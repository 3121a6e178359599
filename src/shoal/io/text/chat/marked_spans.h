#pragma once

#include "shoal/io/text/chat/assistant_spans.h"

namespace shoal::text::chat {

// For a template with {% generation %} blocks. Returns those blocks without any text that the generation
// prompt supplies, since the model never generates that.
std::vector<jinja::Span> find_marked_spans(const jinja::Items& messages, const jinja::Rendering& rendering,
                                           const Renderer& render);

}  // namespace shoal::text::chat
