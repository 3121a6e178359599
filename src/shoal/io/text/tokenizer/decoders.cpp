#include "shoal/io/text/tokenizer/decoders.h"

#include "shoal/core/strings.h"
#include "shoal/io/text/tokenizer/byte_spelling.h"
#include "shoal/io/text/tokenizer/unicode.h"

namespace shoal::text {
namespace {

using Tokens = std::vector<std::string>;

std::string replaced(std::string_view text, const Pattern& pattern, std::string_view replacement) {
  constexpr size_t kLongest = 64 << 10;
  std::string result;
  size_t written = 0;
  pattern(text, [&](Range match) {
    result.append(text, written, match.begin - written).append(replacement);
    require(result.size() <= std::max(text.size(), kLongest),
            "tokenizer.json makes a token longer than 64 KiB; correct its decoder");
    written = match.end;
  });
  return result.append(text, written);
}

// As in `tokenizers`, one invalid byte turns every byte of its run into U+FFFD.
void append_byte_run(const std::string& bytes, Tokens& out) {
  if (find_invalid_utf8(bytes) != std::string_view::npos) {
    out.insert(out.end(), bytes.size(), "\uFFFD");
  } else if (!bytes.empty()) {
    out.push_back(bytes);
  }
}

}  // namespace

std::string bytes_of_alphabet_tokens(const Tokens& tokens) {
  std::string bytes;
  for (const std::string& token : tokens) bytes += from_byte_alphabet(token).value_or(token);
  return bytes;
}

Decoder byte_alphabet_decoder() {
  return [](Tokens& tokens) { tokens = {replace_invalid_utf8(bytes_of_alphabet_tokens(tokens))}; };
}

Decoder byte_fallback_decoder() {
  return [](Tokens& tokens) {
    Tokens result;
    std::string bytes;
    for (std::string& token : tokens) {
      if (const std::optional<char> byte = from_fallback_token(token)) {
        bytes += *byte;
      } else {
        append_byte_run(bytes, result);
        bytes.clear();
        result.push_back(std::move(token));
      }
    }
    append_byte_run(bytes, result);
    tokens = std::move(result);
  };
}

Decoder join_decoder(std::string separator) {
  return [separator = std::move(separator)](Tokens& tokens) { tokens = {join(tokens, separator)}; };
}

Decoder replace_decoder(Pattern pattern, std::string replacement) {
  return [pattern = std::move(pattern), replacement = std::move(replacement)](Tokens& tokens) {
    for (std::string& token : tokens) token = replaced(token, pattern, replacement);
  };
}

Decoder strip_decoder(std::string padding, size_t leading, size_t trailing) {
  return [padding = std::move(padding), leading, trailing](Tokens& tokens) {
    for (std::string& token : tokens) {
      std::string_view rest = token;
      for (size_t i = 0; i < leading && rest.starts_with(padding); ++i) rest.remove_prefix(padding.size());
      for (size_t i = 0; i < trailing && rest.ends_with(padding); ++i) rest.remove_suffix(padding.size());
      token = std::string(rest);
    }
  };
}

Decoder metaspace_decoder(std::string marker, bool has_prefix) {
  return [pattern = literal_pattern(std::move(marker)), has_prefix](Tokens& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      tokens[i] = replaced(tokens[i], pattern, i == 0 && has_prefix ? "" : " ");
    }
  };
}

}  // namespace shoal::text
