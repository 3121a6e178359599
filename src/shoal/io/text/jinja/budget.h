#pragma once

#include <cstddef>

#include "shoal/core/error.h"

namespace shoal::text::jinja {

// A template comes with a downloaded model and is untrusted, so its time, memory and stack are limited.
inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr size_t kMaxTextBytes = size_t{64} << 20;
inline constexpr size_t kMaxSteps = 20'000'000;
inline constexpr int kMaxSyntaxNesting = 100;
inline constexpr int kMaxValueNesting = 300;
inline constexpr int kMaxEvaluationDepth = 1000;

inline void require_text_fits(size_t bytes) {
  require(bytes <= kMaxTextBytes, "the template makes more than ", kMaxTextBytes >> 20, " MiB of text");
}

// Counts the steps left to one rendering. Every allocation costs steps too, so this also limits memory.
class Budget {
 public:
  void spend(size_t steps) {
    if (steps > steps_left_) reject("the template takes more than ", kMaxSteps, " steps");
    steps_left_ -= steps;
  }

  // Charges for a tight loop over bytes or items, at one step per 16.
  void scan(size_t count) { spend(count / 16); }

 private:
  size_t steps_left_ = kMaxSteps;
};

// Counts one level of recursion for as long as it lives.
class Nesting {
 public:
  Nesting(int& depth, int limit) : depth_(depth) {
    if (depth_ >= limit) reject("the template nests or recurses more than ", limit, " levels deep");
    ++depth_;
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

template <typename... Parts>
[[noreturn]] void unsupported(const Parts&... construct) {
  reject(construct..., " is not supported in a chat template");
}

}  // namespace shoal::text::jinja
