#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <string>
#include <string_view>

#include "shoal/core/file.h"

namespace shoal {

// Keeps keys in file order, as Python does. Its look-up is linear, so objects with thousands of keys
// (a vocabulary, a weight map) are parsed as LargeJson.
using Json = nlohmann::ordered_json;
using LargeJson = nlohmann::json;

// Copying and printing a value recurse, so deeper input is refused rather than left to overflow the stack.
inline constexpr int kMaxJsonDepth = 128;

struct JsonLimits {
  int depth = kMaxJsonDepth;
  int64_t keys = INT64_MAX;  // Of one object.
};

// An InputError if the text exceeds them. It parses nothing, and takes linear time.
void require_within(const JsonLimits& limits, std::string_view text, std::string_view source);

// Strict JSON. `source` names the text in the InputError, as in `"data.jsonl" line 7`.
template <typename Value = Json>
Value parse_json(std::string_view text, std::string_view source, const JsonLimits& limits = {});

// Also takes what Python's readers of data take: NaN, Infinity and -Infinity, and control characters that
// are not escaped in strings.
Json parse_loose_json(std::string_view text, std::string_view source);

// A Json is parsed loosely, since Python writes NaN and Infinity into files such as config.json.
template <typename Value = Json>
Value read_json_file(const fs::path& path);

// A Json's numbers have 64 bits. The functions above keep any other, such as a longer integer or NaN, as the
// text that they read, and printing writes that text again. Such a value is a binary one to the library, so
// code that expects an ordinary number refuses it. Empty for every other value.
std::optional<std::string> verbatim_number(const Json& value);

}  // namespace shoal

// Both Json::dump() and operator<< print through this, so no caller can forget verbatim numbers.
template <>
void nlohmann::detail::serializer<shoal::Json>::dump(const shoal::Json& value, bool pretty_print,
                                                     bool ensure_ascii, unsigned indent_step,
                                                     unsigned current_indent);
