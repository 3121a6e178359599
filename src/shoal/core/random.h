#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

namespace shoal {

// A counter-based random generator. A value depends only on the key and its index, and not on which rank
// draws it or on earlier draws. Derive keys as in RandomKey(seed).with(name).with(step).
class RandomKey {
 public:
  // SplitMix64's constants. They are public for ops::uniform_rows, which draws the same values on a GPU.
  static constexpr uint64_t kIncrement = 0x9E3779B97F4A7C15;
  static constexpr uint64_t kFirstMultiplier = 0xBF58476D1CE4E5B9;
  static constexpr uint64_t kSecondMultiplier = 0x94D049BB133111EB;

  constexpr explicit RandomKey(uint64_t seed) : state_(mix(seed)) {}

  constexpr RandomKey with(uint64_t label) const { return RandomKey(bits(label)); }

  constexpr RandomKey with(std::string_view label) const {
    RandomKey key = with(label.size());
    for (const char letter : label) key = key.with(static_cast<unsigned char>(letter));
    return key;
  }

  // Returns a key whose sequence starts at this key's `index`.
  constexpr RandomKey skip(uint64_t index) const {
    RandomKey key = *this;
    key.state_ += index * kIncrement;
    return key;
  }

  constexpr uint64_t state() const { return state_; }
  constexpr uint64_t bits(uint64_t index) const { return mix(skip(index).state_); }

  // Returns a value in [0, 1).
  constexpr double uniform(uint64_t index) const { return static_cast<double>(bits(index) >> 11) * 0x1p-53; }

  double normal(uint64_t index) const {
    return std::sqrt(-2 * std::log(1 - uniform(2 * index))) *
           std::cos(2 * std::numbers::pi * uniform(2 * index + 1));
  }

 private:
  // The SplitMix64 output function.
  static constexpr uint64_t mix(uint64_t value) {
    value += kIncrement;
    value = (value ^ (value >> 30)) * kFirstMultiplier;
    value = (value ^ (value >> 27)) * kSecondMultiplier;
    return value ^ (value >> 31);
  }

  uint64_t state_;
};

}  // namespace shoal
