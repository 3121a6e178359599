#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <string>
#include <string_view>

#include "shoal/core/file.h"

namespace shoal {

// Json keeps keys in file order, as Python does. Its look-up is linear, so objects with thousands of keys,
// such as a vocabulary, are parsed as LargeJson.
using Json = nlohmann::ordered_json;
using LargeJson = nlohmann::json;

// Copying and printing a value recurse, so deeper input is refused rather than left to overflow the stack.
inline constexpr int kMaxJsonDepth = 128;

struct JsonLimits {
  int depth = kMaxJsonDepth;
  int64_t keys = INT64_MAX;  // The most keys in one object.
};

// Throws an InputError if the text exceeds the limits. It scans the text once, without parsing it.
void require_within(const JsonLimits& limits, std::string_view text, std::string_view source);

// Parses strict JSON. `source` names the text in the InputError, as in `"data.jsonl" line 7`.
template <typename Value = Json>
Value parse_json(std::string_view text, std::string_view source, const JsonLimits& limits = {});

// Also accepts what Python's data loaders do: NaN, Infinity, -Infinity and unescaped control characters.
Json parse_loose_json(std::string_view text, std::string_view source);

// A Json may contain NaN and Infinity here, because Python writes them into files such as config.json.
template <typename Value = Json>
Value read_json_file(const fs::path& path);

// The parsers keep NaN, Infinity and numbers too large for 64 bits as their original text, which dump()
// writes back. They are stored as binary values, so code that expects an ordinary number rejects them.
// Returns that text, or nothing for any other value.
std::optional<std::string> verbatim_number(const Json& value);

// Returns the value as JSON, shortened for an error message.
std::string excerpt(const Json& value);

}  // namespace shoal

// Json::dump() and operator<< both call this specialization, so verbatim numbers always print correctly.
template <>
void nlohmann::detail::serializer<shoal::Json>::dump(const shoal::Json& value, bool pretty_print,
                                                     bool ensure_ascii, unsigned indent_step,
                                                     unsigned current_indent);
