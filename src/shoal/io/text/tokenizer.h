#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/file.h"

namespace shoal::text {

// The BPE tokenizer of a model's tokenizer.json, giving the same ids as the `tokenizers` library.
// It never changes once built, so threads may share one, and copies are cheap.
class Tokenizer {
 public:
  // [begin, end) are the bytes of the text that the token came from, widened to whole characters and never
  // trimmed of spaces. The range is empty for tokens that `add_special_tokens` adds.
  struct Token {
    int32_t id;
    size_t begin, end;
  };

  // Tokens that only tokenizer_config.json or its neighbours list are added, as in transformers.
  // A missing or malformed file, or a component that Shoal lacks, is an InputError.
  explicit Tokenizer(const fs::path& model_folder);

  // `add_special_tokens` adds what the model expects around a text, such as a start token. Special tokens
  // that are spelled out in the text are recognised. Invalid UTF-8 is an InputError.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;

  // `quoted` holds ascending byte positions. A control token that covers one is encoded as plain text.
  std::vector<Token> encode_with_offsets(std::string_view text, bool add_special_tokens,
                                         std::span<const size_t> quoted = {}) const;

  // Always valid UTF-8. Special tokens are kept, and unknown ids give nothing.
  std::string decode(std::span<const int32_t> ids) const;

  // What one token adds in the middle of a text. It may be part of a character.
  std::string bytes_of(int32_t id) const;

  // Whether no later token can change the text of these, by completing a UTF-8 character or by invalidating a
  // run of byte-fallback tokens.
  bool is_stable(std::span<const int32_t> ids) const;

  bool has_token(int32_t id) const;

  // The id of an added token, or of an entry of the vocabulary as the file spells it.
  std::optional<int32_t> find(std::string_view token) const;

  // The eos_token of tokenizer_config.json or special_tokens_map.json, else the eos_token_id of config.json.
  std::optional<int32_t> end_token() const;

  bool is_special(int32_t id) const;

  // Whether the token structures a conversation: a special token, or an added one of the form <|name|>.
  bool is_control(int32_t id) const;

  // Whether some control token's spelling starts with this byte.
  bool opens_control_token(char byte) const;

  // One more than the highest id.
  int64_t size() const;

 private:
  struct Pipeline;
  std::shared_ptr<const Pipeline> pipeline_;
};

// Decodes generated tokens incrementally, for streaming. The results of push() followed by the pending text
// equal decode() of all the tokens, except that they continue a prompt and so keep their leading space.
class Detokenizer {
 public:
  Detokenizer(Tokenizer tokenizer, std::span<const int32_t> prompt);

  // Adds a token, and returns the new text that no later token can change: whole characters, or nothing.
  std::string push(int32_t id);

  // The text of the tokens that push() is still holding back.
  std::string pending() const;

 private:
  void start_after(int32_t id);

  Tokenizer tokenizer_;
  // The last emitted token, then the pending ones. It is kept because decoders treat a first token specially.
  std::vector<int32_t> window_;
  size_t emitted_bytes_ = 0;  // The length of that first token's text.
};

}  // namespace shoal::text
