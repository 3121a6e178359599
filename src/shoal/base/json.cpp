#include "shoal/base/json.h"

#include "shoal/base/error.h"

namespace shoal {
namespace {

bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size() && depth <= kMaxJsonDepth; ++at) {
    const char letter = text[at];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\') ++at;
    } else if (letter == '[' || letter == '{') {
      ++depth;
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
  return depth > kMaxJsonDepth;
}

}  // namespace

template <typename Value>
Value parse_json(std::string_view text, std::string_view source) {
  require(!nests_too_deeply(text), source, " nests more than ", kMaxJsonDepth, " levels deep");
  try {
    return Value::parse(text);
  } catch (const nlohmann::json::exception& error) {
    // The library's text starts with its own tag, and may end by quoting any amount of the input.
    const std::string_view reason = error.what();
    reject(source, " is not valid JSON: ", reason.substr(reason.find("] ") + 2, 240));
  }
}

template <typename Value>
Value read_json_file(const fs::path& path) {
  return parse_json<Value>(read_text_file(path), concat(path));
}

template Json parse_json<Json>(std::string_view, std::string_view);
template LargeJson parse_json<LargeJson>(std::string_view, std::string_view);
template Json read_json_file<Json>(const fs::path&);
template LargeJson read_json_file<LargeJson>(const fs::path&);

}  // namespace shoal
