#pragma once

#include <nlohmann/json.hpp>

#include <string_view>

#include "shoal/base/file.h"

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

template <typename Value = Json>
Value read_json_file(const fs::path& path);

}  // namespace shoal
