#include "shoal/core/encoding.h"

#include <unicode/ucnv.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <array>
#include <utility>

#include "shoal/core/error.h"

namespace shoal {

TextEncoding encoding_of(std::string_view start) {
  constexpr TextEncoding kMarked[] = {
      {"UTF-8", 1, 3}, {"UTF-16LE", 2, 2}, {"UTF-16BE", 2, 2}, {"UTF-32LE", 4, 4}, {"UTF-32BE", 4, 4}};
  const std::string mark(start.substr(0, 4));
  UErrorCode status = U_ZERO_ERROR;
  const char* name = ucnv_detectUnicodeSignature(mark.data(), std::ssize(mark), nullptr, &status);
  // Only these marks are accepted. ICU also detects UTF-7, whose mark looks like ordinary text.
  for (const TextEncoding& encoding : kMarked) {
    if (name != nullptr && std::string_view(name) == encoding.name) return encoding;
  }
  return {};
}

TextDecoder::TextDecoder(TextEncoding encoding, std::string source)
    : encoding_(encoding), source_(std::move(source)), from_(open(encoding.name)), to_(open("UTF-8")) {}

TextDecoder::Converter TextDecoder::open(const char* name) {
  UErrorCode status = U_ZERO_ERROR;
  Converter converter(ucnv_open(name, &status), ucnv_close);
  ucnv_setToUCallBack(converter.get(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  ensure(U_SUCCESS(status), "ICU cannot convert ", name, ": ", u_errorName(status));
  return converter;
}

std::string TextDecoder::decode(std::string_view chunk, bool is_last) {
  constexpr std::string_view kRemedy = "; save the file as UTF-8, or convert it with iconv";
  // UTF-16 without a byte-order mark is often valid UTF-8, and only its zero bytes give it away.
  if (std::exchange(is_at_start_, false) && encoding_.unit_bytes == 1) {
    require(chunk.substr(0, 4).find('\0') == std::string_view::npos, source_,
            " line 1 has zero bytes, as UTF-16 does, but no byte-order mark", kRemedy);
  }
  // UTF-16 grows by at most half, plus a character left from the previous chunk. With that much room, one
  // call converts everything and leaves nothing in ICU's intermediate buffer, the pivot.
  std::string text(chunk.size() + (encoding_.unit_bytes == 2 ? chunk.size() / 2 : 0) + 8, '\0');
  std::array<UChar, 1024> pivot{};
  UChar* pivot_begin = pivot.data();
  UChar* pivot_end = pivot.data();
  const char* next = chunk.empty() ? "" : chunk.data();
  char* end = text.data();
  UErrorCode status = U_ZERO_ERROR;
  ucnv_convertEx(to_.get(), from_.get(), &end, end + text.size(), &next, next + chunk.size(), pivot.data(),
                 &pivot_begin, &pivot_end, pivot.data() + pivot.size(), /*reset=*/false, is_last, &status);
  text.resize(end - text.data());
  // After an error, the text just before it is still in the pivot.
  line_feeds_ += std::ranges::count(text, '\n') + std::count(pivot_begin, pivot_end, u'\n');
  carriage_returns_ += std::ranges::count(text, '\r') + std::count(pivot_begin, pivot_end, u'\r');
  require(U_SUCCESS(status), source_, " line ", std::max(line_feeds_, carriage_returns_) + 1,
          ": the text is not ", encoding_.name, kRemedy);
  return text;
}

std::string decode_text(std::string_view bytes, std::string_view source) {
  const TextEncoding encoding = encoding_of(bytes);
  return TextDecoder(encoding, std::string(source))
      .decode(bytes.substr(encoding.mark_bytes), /*is_last=*/true);
}

void append_utf8(std::string& text, char32_t code_point) {
  std::array<char, U8_MAX_LENGTH> bytes{};
  size_t size = 0;
  U8_APPEND_UNSAFE(bytes, size, code_point);
  text.append(bytes.data(), size);
}

}  // namespace shoal
