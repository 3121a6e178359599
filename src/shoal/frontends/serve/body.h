#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/json.h"

namespace shoal::serve {

// Tighter than a file's. A template finds a key by a linear search, so one that visits every key of a
// client's object takes time that grows with the square of its width.
inline constexpr JsonLimits kBodyLimits{.depth = 64, .keys = 1024};

// A request's JSON object. Null counts as absent. A wrong value is an ApiError that names its field, so the
// names are constants.
class Body {
 public:
  explicit Body(std::string_view text);

  const Json& json() const { return object_; }
  const Json* find(const char* name) const;
  const Json& get(const char* name) const;

  bool flag(const char* name, bool fallback = false) const;
  std::optional<int64_t> integer(const char* name, int64_t least, int64_t most) const;
  std::optional<std::string> text(const char* name, size_t most_bytes) const;
  std::optional<double> number(const char* name, double least, double most) const;

  // Reads a required field that is a string or a list of strings.
  std::vector<std::string> strings(const char* name) const;

  // `why` follows "but".
  [[noreturn]] void refuse(const char* name, std::string_view why) const;

 private:
  Json object_;
};

}  // namespace shoal::serve
