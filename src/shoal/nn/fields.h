#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "shoal/core/error.h"
#include "shoal/core/json.h"

namespace shoal::nn {

// Typed reading of a JSON object that transformers or PEFT wrote. Null counts as absent. Errors name file and
// key.
class Fields {
 public:
  Fields(Json object, std::string source) : object_(std::move(object)), source_(std::move(source)) {
    require(object_.is_object(), source_, " must be a JSON object");
  }
  explicit Fields(const fs::path& file) : Fields(read_json_file(file), concat(file)) {}

  const Json& json() const { return object_; }
  const std::string& source() const { return source_; }

  bool has(const std::string& key) const { return object_.contains(key) && !object_[key].is_null(); }

  template <typename Value>
  std::optional<Value> find(const std::string& key) const {
    if (!has(key)) return std::nullopt;
    const Json& value = object_[key];
    if constexpr (std::is_same_v<Value, int64_t> || std::is_same_v<Value, std::vector<int64_t>>) {
      // A lone value is its own only item.
      if (!std::all_of(value.begin(), value.end(), converts_exactly))
        refuse(key, "it must be a whole number");
    }
    try {
      return value.get<Value>();
    } catch (const Json::type_error&) {
      refuse(key, "that is not the kind of value it takes");
    }
  }

  template <typename Value>
  Value get(const std::string& key) const {
    require(has(key), source_, " has no \"", key, "\"; add it");
    return *find<Value>(key);
  }

  template <typename Value>
  Value get(const std::string& key, Value fallback) const {
    return find<Value>(key).value_or(std::move(fallback));
  }

  // A count or a width, small enough that products of a few cannot overflow.
  int64_t size(const std::string& key, std::optional<int64_t> fallback = std::nullopt) const {
    if (!has(key) && fallback) return *fallback;
    const auto value = get<int64_t>(key);
    if (value < 1 || value > (1 << 24)) refuse(key, "it must be between 1 and 16777216");
    return value;
  }

  double probability(const std::string& key, double fallback) const {
    const double value = get(key, fallback);
    if (value < 0 || value >= 1) refuse(key, "it must be at least 0 and below 1");
    return value;
  }

  [[noreturn]] void refuse(const std::string& key, std::string_view why) const {
    reject(source_, ": \"", key, "\" is ", object_.value(key, Json()).dump().substr(0, 200), ", but ", why);
  }

 private:
  static bool converts_exactly(const Json& value) {
    if (value.is_number_unsigned()) return value.get<uint64_t>() <= INT64_MAX;
    if (!value.is_number_float()) return true;
    const auto number = value.get<double>();
    return std::abs(number) < 0x1p63 && number == std::trunc(number);
  }

  Json object_;
  std::string source_;
};

}  // namespace shoal::nn
