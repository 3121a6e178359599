#pragma once

#include <string>
#include <string_view>

namespace shoal {

enum class Encoding { Utf8, Utf16Little, Utf16Big };

struct DetectedEncoding {
  Encoding encoding;
  size_t mark_bytes;  // The length of the byte-order mark, or 0.
};

// From a file's first bytes. Unmarked UTF-16 is recognised when its first character is ASCII.
DetectedEncoding detect_encoding(std::string_view start);

// UTF-8 passes through unchecked. Broken UTF-16 becomes U+FFFD.
std::string to_utf8(std::string_view bytes, Encoding encoding);

void append_utf8(std::string& text, char32_t code_point);

}  // namespace shoal
