#include "shoal/core/encoding.h"

#include "shoal/core/error.h"
#include "support/scratch.h"

namespace shoal {
namespace {

using namespace std::string_literals;
using testing::is_rejected_with;

TEST(Encoding, GivesTheSameTextWholeAndByteByByte) {
  const std::string text = "a\u00E9\U0001F41F";
  for (const std::string& bytes :
       {text, "\xEF\xBB\xBF" + text, "\xFF\xFE\x61\0\xE9\0\x3D\xD8\x1F\xDC"s,
        "\xFE\xFF\0\x61\0\xE9\xD8\x3D\xDC\x1F"s, "\xFF\xFE\0\0\x61\0\0\0\xE9\0\0\0\x1F\xF4\x01\0"s,
        "\0\0\xFE\xFF\0\0\0\x61\0\0\0\xE9\0\x01\xF4\x1F"s}) {
    EXPECT_EQ(decode_text(bytes, "file"), text);
    const TextEncoding encoding = encoding_of(bytes);
    TextDecoder decoder(encoding, "file");
    std::string joined;
    for (size_t at = encoding.mark_bytes; at < bytes.size(); ++at) {
      joined += decoder.decode(bytes.substr(at, 1), at + 1 == bytes.size());
    }
    EXPECT_EQ(joined, text);
  }
  EXPECT_EQ(decode_text("", "file"), "");
  EXPECT_EQ(decode_text("+/v8 is how UTF-7 starts", "file"), "+/v8 is how UTF-7 starts");
}

TEST(Encoding, NamesTheLineOfBadBytes) {
  std::string long_utf16 = "\xFE\xFF";
  for (int line = 0; line < 3000; ++line) long_utf16 += "\x4E\x2D\0\n"s;
  for (const auto& each : std::vector<std::pair<std::string, std::string>>{
           {"a\nb\ncaf\xE9\nd\n", "file line 3: the text is not UTF-8; save the file as UTF-8"},
           {"a\r\nb\xC3", "line 2: the text is not UTF-8"},
           {"a\rb\r\xED\xA0\x80", "line 3: the text is not UTF-8"},
           {std::string(5000, '\n') + "\xC0\x80\n", "line 5001: the text is not UTF-8"},
           {"\xFF\xFE\n\0\x3D\xD8\x61\0\n\0"s, "line 2: the text is not UTF-16LE"},
           {long_utf16 + "\xDC\x1F\0\n"s, "line 3001: the text is not UTF-16BE"},
           {"\xFF\xFE\0\0\0\0\x11\0"s, "line 1: the text is not UTF-32LE"},
           {"a\0b\0"s, "line 1 has zero bytes"}}) {
    EXPECT_THAT([&] { decode_text(each.first, "file"); }, is_rejected_with(each.second));
  }
}

}  // namespace
}  // namespace shoal
