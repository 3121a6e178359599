#include "shoal/base/encoding.h"

namespace shoal {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

bool is_high_surrogate(char32_t unit) { return unit >= 0xD800 && unit < 0xDC00; }
bool is_low_surrogate(char32_t unit) { return unit >= 0xDC00 && unit < 0xE000; }

}  // namespace

DetectedEncoding detect_encoding(std::string_view start) {
  if (start.starts_with("\xEF\xBB\xBF")) return {Encoding::Utf8, 3};
  if (start.starts_with("\xFF\xFE")) return {Encoding::Utf16Little, 2};
  if (start.starts_with("\xFE\xFF")) return {Encoding::Utf16Big, 2};
  if (start.size() >= 2 && start[0] != 0 && start[1] == 0) return {Encoding::Utf16Little, 0};
  if (start.size() >= 2 && start[0] == 0 && start[1] != 0) return {Encoding::Utf16Big, 0};
  return {Encoding::Utf8, 0};
}

std::string to_utf8(std::string_view bytes, Encoding encoding) {
  if (encoding == Encoding::Utf8) return std::string(bytes);
  const size_t high_byte = encoding == Encoding::Utf16Little ? 1 : 0;
  const auto unit_at = [&](size_t at) -> char32_t {
    return static_cast<unsigned char>(bytes[at + high_byte]) << 8 |
           static_cast<unsigned char>(bytes[at + 1 - high_byte]);
  };
  std::string text;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t code_point = unit_at(at);
    if (is_high_surrogate(code_point) && at + 3 < bytes.size() && is_low_surrogate(unit_at(at + 2))) {
      at += 2;
      code_point = 0x10000 + ((code_point - 0xD800) << 10) + (unit_at(at) - 0xDC00);
    } else if (is_high_surrogate(code_point) || is_low_surrogate(code_point)) {
      code_point = kReplacement;
    }
    append_utf8(text, code_point);
  }
  if (bytes.size() % 2 != 0) append_utf8(text, kReplacement);
  return text;
}

void append_utf8(std::string& text, char32_t code_point) {
  if (code_point < 0x80) {
    text += static_cast<char>(code_point);
    return;
  }
  const int continuations = code_point < 0x800 ? 1 : (code_point < 0x10000 ? 2 : 3);
  text += static_cast<char>((0xFF80 >> continuations) | (code_point >> (6 * continuations)));
  for (int i = continuations - 1; i >= 0; --i) {
    text += static_cast<char>(0x80 | ((code_point >> (6 * i)) & 0x3F));
  }
}

}  // namespace shoal
