#include "shoal/inference/acceptance.h"

#include <algorithm>

namespace shoal::inference {
namespace {

// A class reaches from one of these bounds to the next.
constexpr std::array<int64_t, 7> kMatchBounds = {2, 3, 4, 6, 8, 16, 32};
constexpr std::array kProbabilityBounds = {0.2, 0.4, 0.6, 0.8, 0.95};

// Assumed until tokens have been counted: for matches, for guesses, and for any guess.
constexpr std::array kPriorRates = {0.15, 0.3, 0.42, 0.55, 0.65, 0.78, 0.88, 0.94,
                                    0.25, 0.4, 0.55, 0.7,  0.85, 0.95, 0.6};

// The estimate that one starts from weighs as much as this many tokens.
constexpr double kPriorTokens = 8;

// About this many of the latest tokens of a class count.
constexpr double kSequenceMemory = 50;
constexpr double kEngineMemory = 500;

}  // namespace

Acceptance::Class Acceptance::of_match(int64_t length) {
  return std::ranges::upper_bound(kMatchBounds, length) - kMatchBounds.begin();
}

Acceptance::Class Acceptance::of_guess(double probability) {
  return kMatchBounds.size() + 1 +
         (std::ranges::upper_bound(kProbabilityBounds, probability) - kProbabilityBounds.begin());
}

Acceptance::Class Acceptance::of_any_guess() {
  static_assert(kClasses == kPriorRates.size() &&
                kClasses == kMatchBounds.size() + kProbabilityBounds.size() + 3);
  return kClasses - 1;
}

void Acceptance::record(Class kind, bool accepted) {
  const double kept = 1 - 1 / (parent_ == nullptr ? kEngineMemory : kSequenceMemory);
  Counts& counts = counts_[kind];
  counts = {kept * counts.accepted + (accepted ? 1 : 0), kept * counts.drafted + 1};
  if (parent_ != nullptr) parent_->record(kind, accepted);
}

double Acceptance::rate(Class kind) const {
  const double prior = parent_ == nullptr ? kPriorRates[kind] : parent_->rate(kind);
  return (counts_[kind].accepted + kPriorTokens * prior) / (counts_[kind].drafted + kPriorTokens);
}

}  // namespace shoal::inference
