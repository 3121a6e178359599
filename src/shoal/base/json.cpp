#include "shoal/base/json.h"

#include <vector>

#include "shoal/base/error.h"

namespace shoal {

void require_within(const JsonLimits& limits, std::string_view text, std::string_view source) {
  std::vector<int64_t> keys;  // Of each open object or array.
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\') ++at;
    } else if (letter == '[' || letter == '{') {
      keys.push_back(0);
      require(std::ssize(keys) <= limits.depth, source, " nests more than ", limits.depth, " levels deep");
    } else if (!keys.empty() && (letter == ']' || letter == '}')) {
      keys.pop_back();
    } else if (!keys.empty() && letter == ':') {
      require(++keys.back() <= limits.keys, source, " has an object with more than ", limits.keys, " keys");
    }
  }
}

template <typename Value>
Value parse_json(std::string_view text, std::string_view source, const JsonLimits& limits) {
  require_within(limits, text, source);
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

template Json parse_json<Json>(std::string_view, std::string_view, const JsonLimits&);
template LargeJson parse_json<LargeJson>(std::string_view, std::string_view, const JsonLimits&);
template Json read_json_file<Json>(const fs::path&);
template LargeJson read_json_file<LargeJson>(const fs::path&);

}  // namespace shoal
