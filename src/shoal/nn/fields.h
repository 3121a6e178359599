#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "shoal/core/error.h"
#include "shoal/core/json.h"

namespace shoal::nn {

// Typed access to a JSON object that transformers or PEFT wrote. A null counts as absent, and every error
// names the file and the key.
class Fields {
 public:
  Fields(Json object, std::string source) : object_(std::move(object)), source_(std::move(source)) {
    require(object_.is_object(), source_, " must be a JSON object");
  }
  explicit Fields(const fs::path& file) : Fields(read_json_file(file), concat(file)) {}

  const Json& json() const { return object_; }
  const std::string& source() const { return source_; }

  // Sets the values of keys that the file lacks. An earlier default for the same key wins.
  void set_defaults(std::map<std::string, Json> defaults) { defaults_.merge(defaults); }

  // Maps each key that callers use to the key that this file has in its place.
  void rename(std::map<std::string, std::string> spellings) { spellings_.merge(spellings); }
  std::string spelling(const std::string& key) const {
    return spellings_.contains(key) ? spellings_.at(key) : key;
  }

  bool has(const std::string& key) const { return lookup(key) != nullptr; }

  // For the few keys in which an explicit null turns the default off.
  bool is_null(const std::string& key) const {
    const auto found = object_.find(spelling(key));
    return found != object_.end() && found->is_null();
  }

  template <typename Value>
  std::optional<Value> find(const std::string& key) const {
    if (!has(key)) return std::nullopt;
    const Json& value = *lookup(key);
    if constexpr (std::is_same_v<Value, int64_t> || std::is_same_v<Value, std::vector<int64_t>>) {
      // Iterating over a JSON number visits the number itself.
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
    require(has(key), source_, " has no \"", spelling(key), "\"; add it");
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
    const std::string own = spelling(key);
    reject(source_, ": \"", own, "\" is ", object_.value(own, Json()).dump().substr(0, 200), ", but ", why);
  }

 private:
  const Json* lookup(const std::string& key) const {
    const auto found = object_.find(spelling(key));
    if (found != object_.end() && !found->is_null()) return &*found;
    return defaults_.contains(key) ? &defaults_.at(key) : nullptr;
  }

  static bool converts_exactly(const Json& value) {
    if (value.is_number_unsigned()) return value.get<uint64_t>() <= INT64_MAX;
    if (!value.is_number_float()) return true;
    const auto number = value.get<double>();
    return std::abs(number) < 0x1p63 && number == std::trunc(number);
  }

  Json object_;
  std::string source_;
  std::map<std::string, Json> defaults_;
  std::map<std::string, std::string> spellings_;
};

}  // namespace shoal::nn
