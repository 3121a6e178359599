#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/json.h"

namespace shoal::serve {

// These are tighter than a file's limits. A template finds a key by linear search, so visiting every key of a
// client's object takes quadratic time.
inline constexpr JsonLimits kBodyLimits{.depth = 64, .keys = 1024};

// Each throws an ApiError that points to the field, whose name must have static lifetime. The first says
// `"NAME" is VALUE, but WHY`.
[[noreturn]] void refuse_value(const char* name, const Json& value, std::string_view why);
[[noreturn]] void refuse_absence(const char* name);

// A request's JSON object, in which null counts as absent. A bad value throws an ApiError that points to the
// field's name, so names must have static lifetime.
class Body {
 public:
  explicit Body(std::string_view text);

  const Json& json() const { return object_; }
  const Json* find(const char* name) const;
  const Json& get(const char* name) const;
  Json value(const char* name) const { return object_.value(name, Json()); }

  bool flag(const char* name, bool fallback = false) const;
  std::optional<int64_t> integer(const char* name, int64_t least, int64_t most) const;
  std::optional<std::string> text(const char* name, size_t most_bytes) const;
  std::optional<double> number(const char* name, double least, double most) const;

  // Reads a required field that is a string or a list of strings.
  std::vector<std::string> strings(const char* name) const;

  [[noreturn]] void refuse(const char* name, std::string_view why) const;

 private:
  Json object_;
};

}  // namespace shoal::serve
