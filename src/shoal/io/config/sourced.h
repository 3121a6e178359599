#pragma once

#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "shoal/core/error.h"

namespace shoal::config {

// A setting's value and where it came from, for messages: "ds.json: gradient_clipping", "--lr" or "default".
template <typename T>
struct Sourced {
  T value;
  std::string source;
};

// Empty if the key or flag was not given.
template <typename T>
using MaybeSourced = std::optional<Sourced<T>>;

// The numbers that a setting may take. Both ends are included unless `below_high` is set.
struct Range {
  double low = 0;
  double high = std::numeric_limits<double>::max();
  bool below_high = false;

  void check(double value, std::string_view source) const;
};

inline constexpr Range kNotNegative;
inline constexpr Range kFraction{.high = 1};
inline constexpr Range kBelowOne{.high = 1, .below_high = true};

// The shortest text that reads back as the same number.
std::string number_text(double value);

template <typename T>
std::string value_text(const T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    return number_text(value);
  } else {
    return concat(std::boolalpha, value);
  }
}

template <typename T>
MaybeSourced<T> from_flag(std::string_view flag, const std::optional<T>& value, Range range = {}) {
  if (!value) return std::nullopt;
  if constexpr (std::is_arithmetic_v<T>) range.check(*value, flag);
  return Sourced<T>{*value, std::string(flag)};
}

template <typename First, typename Second>
[[noreturn]] void conflict(const Sourced<First>& key, const Sourced<Second>& other) {
  reject(key.source, " is ", value_text(key.value), ", but ", other.source, " is ", value_text(other.value),
         "; remove one, or set the key to \"auto\"");
}

// Returns the key or the flag, whichever is given. If both are, their values must be equal.
template <typename T>
MaybeSourced<T> key_or_flag(const MaybeSourced<T>& key, const MaybeSourced<T>& flag) {
  if (key && flag && key->value != flag->value) conflict(*key, *flag);
  return key ? key : flag;
}

// Looks a name up in `names`, ignoring case, and returns the spelling there. An unknown name is an error.
MaybeSourced<std::string> one_of(MaybeSourced<std::string> name, std::span<const std::string> names);

}  // namespace shoal::config
