#pragma once

#include <functional>
#include <string>

#include "shoal/io/text/tokenizer/pattern.h"
#include "shoal/io/text/tokenizer/pieces.h"

// The building blocks of tokenizer.json's normalizers and pre-tokenizers.
namespace shoal::text {

using Step = std::function<void(Pieces&)>;

Step nfc_step();
Step replace_step(Pattern pattern, std::string replacement);
Step byte_alphabet_step();

// Which pieces get a prefix. Only `Always` adds it to a piece that starts with it already.
enum class Prefix { Always, IfMissing, IfMissingAtStartOfInput };
Step prefix_step(std::string prefix, Prefix when);

// SplitDelimiterBehavior of `tokenizers`: what a split does with its matches. `Contiguous` joins adjacent
// ones.
enum class Delimiters { Removed, Isolated, MergedWithPrevious, MergedWithNext, Contiguous };

// With `invert`, the delimiters are the gaps between the matches.
Step split_step(Pattern pattern, Delimiters delimiters, bool invert = false);

}  // namespace shoal::text
