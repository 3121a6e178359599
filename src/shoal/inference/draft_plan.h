#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

// Decides how many drafted tokens a pass should verify. It uses no tensors and reads no clock.
namespace shoal::inference {

// Learns how the time of a pass grows with its rows. A machine's speed drifts, and contexts grow, so it only
// compares each pass with the one before, and only if both had the same number of sequences.
class PassCosts {
 public:
  PassCosts();

  void record(int64_t sequences, int64_t rows, double seconds);

  // The time of a pass with this many rows, relative to that of a pass with one.
  double relative(int64_t rows) const;

  // The time of a pass with one row, judged by the last pass alone. It is 0 before the first.
  double unit_seconds() const { return last_.seconds / relative(last_.rows); }

 private:
  static constexpr int64_t kMostRows = 256;  // Further rows are taken to cost as much as the average one.

  // The share by which one more row lengthens a pass, as a Kalman filter's estimate.
  struct Growth {
    double mean, variance;
  };

  struct Pass {
    int64_t sequences = 0, rows = 1;
    double seconds = 0;
  };

  static Growth prior(int64_t rows);
  void compare(const Pass& smaller, const Pass& larger);
  void accumulate();

  std::array<Growth, kMostRows + 1> growth_{};  // Entry n is for the nth row.
  std::array<double, kMostRows + 1> relative_{};
  Pass last_;
};

// The tokens that one sequence is predicted to go on with.
struct Draft {
  std::vector<int32_t> tokens;
  std::vector<double> chances;  // For each token, that it and all before it are accepted.

  // `chance` is that of this token, given that the earlier ones are accepted.
  void add(int32_t token, double chance) {
    tokens.push_back(token);
    chances.push_back(chances.empty() ? chance : chances.back() * chance);
  }
};

struct DraftPlan {
  std::vector<int64_t> lengths;  // How much of each draft to verify.
  double rate;                   // The expected tokens in the time of a pass with one row.
};

// Chooses the lengths with the best rate, which add up to at most `room`. There is a draft, perhaps empty,
// for each sequence of the pass. `spent` is the time that drafting takes, in the units of
// PassCosts::relative.
DraftPlan plan_drafts(std::span<const Draft> drafts, int64_t room, const PassCosts& costs, double spent);

}  // namespace shoal::inference
