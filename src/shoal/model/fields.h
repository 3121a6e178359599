#pragma once

#include <optional>
#include <string>
#include <type_traits>

#include "shoal/base/error.h"
#include "shoal/base/json.h"

namespace shoal::model {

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
    try {
      if (!std::is_same_v<Value, int64_t> || value.get<double>() == value.get<int64_t>()) {
        return value.get<Value>();
      }
    } catch (const Json::type_error&) {
      refuse(key, "that is not the kind of value it takes");
    }
    refuse(key, "it must be a whole number");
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

  [[noreturn]] void refuse(const std::string& key, std::string_view why) const {
    reject(source_, ": \"", key, "\" is ", object_.value(key, Json()).dump().substr(0, 200), ", but ", why);
  }

 private:
  Json object_;
  std::string source_;
};

}  // namespace shoal::model
