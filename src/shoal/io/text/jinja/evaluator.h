#pragma once

#include <ctime>
#include <string>
#include <vector>

#include "shoal/io/text/jinja/syntax.h"

// Renders a parsed template, as jinja2 does in transformers' apply_chat_template.
namespace shoal::text::jinja {

using Span = std::pair<size_t, size_t>;  // Bytes [begin, end).

// The output, and where its parts came from. Text captured by a macro or a `set` block is not tracked.
struct Rendering {
  // The output of one loop iteration over a mapping, such as a message. `item` may dangle: only compare it.
  struct Iteration {
    const Mapping* item;
    Span span;
  };

  std::string text;
  std::vector<Iteration> iterations;  // Only those that printed something.
  std::vector<Span> generations;
  bool captured_generation = false;
};

// Any failure is an InputError that starts with the template's origin and the line.
Rendering render(const Program& program, const Entries& variables, const std::tm& now);

}  // namespace shoal::text::jinja
