#pragma once

#include "shoal/core/json.h"
#include "shoal/io/grammar/rules.h"

namespace shoal::grammar {

// Adds the rules for instances of the schema at `pointer` in the document, and returns the first rule's name.
// Every text that they match is valid, but not every valid text matches; docs/structured-output.md says
// which.
//
// xgrammar has a converter of its own, which is not used because its output is not always valid: it lets raw
// control characters into a string of bounded length, and ignores the keywords beside "$ref" and "anyOf".
std::string add_schema(const Json& document, const std::string& pointer, Rules& rules);

}  // namespace shoal::grammar
