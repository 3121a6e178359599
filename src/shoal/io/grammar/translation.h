#pragma once

#include "shoal/io/grammar/format.h"
#include "shoal/io/text/tokenizer.h"

namespace shoal::grammar {

// The bytes that stand for every control token in xgrammar's vocabulary. They are not UTF-8, so only a rule
// that names the token matches them.
inline constexpr std::string_view kControlBytes = "\xFF\x01\x02";

// Returns the format as xgrammar's EBNF. An InputError starts with the name of the part that it concerns.
std::string to_rules(const Format& format, const text::Tokenizer& tokenizer, int64_t vocabulary_size);

}  // namespace shoal::grammar
