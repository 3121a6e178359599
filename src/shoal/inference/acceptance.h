#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace shoal::inference {

// Estimates how often a drafted token is accepted, given that the ones before it are. Tokens fall into
// classes by the evidence for them: the length of prompt lookup's match, or the draft model's probability.
class Acceptance {
 public:
  using Class = size_t;

  static Class of_match(int64_t length);
  static Class of_guess(double probability);
  static Class of_any_guess();  // For a guess that is not yet made.

  // A sequence's estimates start from those of its engine, and also add to them. The engine's have no parent,
  // and outlive the sequences'.
  explicit Acceptance(Acceptance* parent = nullptr) : parent_(parent) {}

  void record(Class kind, bool accepted);
  double rate(Class kind) const;

 private:
  static constexpr size_t kClasses = 15;

  // Older tokens count less.
  struct Counts {
    double accepted = 0, drafted = 0;
  };

  Acceptance* parent_;
  std::array<Counts, kClasses> counts_{};
};

}  // namespace shoal::inference
