#pragma once

#include <ctime>
#include <string>
#include <vector>

#include "shoal/io/text/jinja/syntax.h"

namespace shoal::text::jinja {

using Span = std::pair<size_t, size_t>;  // Bytes [begin, end).

// The output, and where parts of it came from. What a macro or a `set` block captures has no known place.
struct Rendering {
  // One pass of a loop whose item was a mapping. The address identifies the item and must not be followed.
  struct Pass {
    const Mapping* item;
    Span span;
  };

  std::string text;
  std::vector<Pass> passes;  // Only those that printed something.
  std::vector<Span> generations;
  bool captured_generation = false;
};

// Any failure is an InputError that starts with the template's origin and the line.
Rendering render(const Program& program, const Entries& variables, const std::tm& now);

}  // namespace shoal::text::jinja
