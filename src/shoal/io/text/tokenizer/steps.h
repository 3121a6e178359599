#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shoal/io/text/tokenizer/pattern.h"
#include "shoal/io/text/tokenizer/pieces.h"

// The building blocks of tokenizer.json's normalizers, pre-tokenizers and decoders.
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

// A decoder of tokenizer.json, which rewrites the list of token strings. The final list is concatenated.
using Decoder = std::function<void(std::vector<std::string>& tokens)>;

// A token from outside the byte alphabet stands for itself.
std::string bytes_of_alphabet_tokens(const std::vector<std::string>& tokens);

Decoder byte_alphabet_decoder();
Decoder byte_fallback_decoder();
Decoder join_decoder(std::string separator);
Decoder replace_decoder(Pattern pattern, std::string replacement);

// Removes `padding` from each token, at most `leading` and `trailing` times.
Decoder strip_decoder(std::string padding, size_t leading, size_t trailing);

// Turns `marker` into a space, or into nothing in the first token if encoding put a prefix there.
Decoder metaspace_decoder(std::string marker, bool has_prefix);

}  // namespace shoal::text
