#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct UConverter;

namespace shoal {

// Text is UTF-8 unless a byte-order mark says that it is UTF-16 or UTF-32. Nothing is guessed or replaced.
struct TextEncoding {
  const char* name = "UTF-8";
  int unit_bytes = 1;
  int mark_bytes = 0;
};

// Detects the encoding from the byte-order mark in a file's first bytes.
TextEncoding encoding_of(std::string_view start);

// Converts a file to UTF-8 one chunk at a time. Invalid bytes throw an InputError that names `source` and the
// line.
class TextDecoder {
 public:
  TextDecoder(TextEncoding encoding, std::string source);

  // A chunk may end inside a character, unless it is the last.
  std::string decode(std::string_view chunk, bool is_last);

 private:
  using Converter = std::unique_ptr<UConverter, void (*)(UConverter*)>;
  static Converter open(const char* name);

  TextEncoding encoding_;
  std::string source_;
  Converter from_;
  Converter to_;
  bool is_at_start_ = true;
  int64_t line_feeds_ = 0;
  int64_t carriage_returns_ = 0;
};

// Converts a whole file to UTF-8, and drops its byte-order mark.
std::string decode_text(std::string_view bytes, std::string_view source);

void append_utf8(std::string& text, char32_t code_point);

}  // namespace shoal
