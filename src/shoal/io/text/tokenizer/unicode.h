#pragma once

#include <string>
#include <string_view>

// UTF-8 decoding, character classes and NFC normalization for the tokenizer.
namespace shoal::text {

struct Character {
  char32_t code_point;  // U+FFFD if not valid.
  size_t length;        // In bytes. If not valid, the longest part that could have begun a character, or 1.
  bool valid;
};

Character multibyte_character_at(std::string_view text, size_t at);

inline Character character_at(std::string_view text, size_t at) {
  const auto byte = static_cast<unsigned char>(text[at]);
  return byte < 0x80 ? Character{byte, 1, true} : multibyte_character_at(text, at);
}

// The character that ends at `end`, in valid UTF-8.
Character character_before(std::string_view text, size_t end);

// The position of the first byte that is not part of a UTF-8 character, or npos.
size_t find_invalid_utf8(std::string_view text);

// Whether the last bytes begin a character that more bytes could complete.
bool ends_inside_character(std::string_view bytes);

std::string replace_invalid_utf8(std::string_view bytes);

// Character classes, as the `tokenizers` library defines them.
bool is_space(char32_t code_point);
bool is_number(char32_t code_point);
bool is_punctuation(char32_t code_point);
bool is_word_character(char32_t code_point);

// The length of the first character and its combining marks, which NFC normalizes as a unit.
size_t nfc_unit_length(std::string_view text);
std::string to_nfc(std::string_view unit);

}  // namespace shoal::text
