#include "shoal/inference/draft_plan.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

namespace shoal::inference {
namespace {

// Until it is measured, reading the weights is taken to cost as much as computing this many rows.
constexpr double kRowsPerWeightRead = 7;

// The usual relative difference between the times of two equal passes.
constexpr double kTimingNoise = 0.07;

// In each pass, estimates return to their prior by this share. So a cost that was overestimated, and that
// drafts have avoided since, is measured again.
constexpr double kCostForgetting = 0.001;

// The estimates are rough, so drafts must promise at least this factor.
constexpr double kLeastGain = 1.02;

}  // namespace

PassCosts::Growth PassCosts::prior(int64_t rows) {
  const double mean = 1 / (kRowsPerWeightRead + static_cast<double>(rows) - 1);
  return {mean, mean * mean};
}

PassCosts::PassCosts() {
  for (int64_t rows = 2; rows <= kMostRows; ++rows) growth_[rows] = prior(rows);
  accumulate();
}

// Noise may make a row's estimate negative. Raising each such to 0 would overstate the cost of many cheap
// rows, so only their product is kept from falling.
void PassCosts::accumulate() {
  double product = relative_[1] = 1;
  for (int64_t rows = 2; rows <= kMostRows; ++rows) {
    product *= 1 + growth_[rows].mean;
    relative_[rows] = std::max(relative_[rows - 1], product);
  }
}

double PassCosts::relative(int64_t rows) const {
  return rows <= kMostRows ? relative_[rows] : relative_[kMostRows] * static_cast<double>(rows) / kMostRows;
}

void PassCosts::record(int64_t sequences, int64_t rows, double seconds) {
  const Pass pass{sequences, rows, seconds}, before = std::exchange(last_, pass);
  if (before.sequences == sequences && std::max(before.rows, rows) <= kMostRows) {
    before.rows < rows ? compare(before, pass) : compare(pass, before);
  }
  for (int64_t row = 2; row <= kMostRows; ++row) {
    Growth& growth = growth_[row];
    const Growth start = prior(row);
    growth.mean += kCostForgetting * (start.mean - growth.mean);
    growth.variance += kCostForgetting * (start.variance - growth.variance);
  }
  accumulate();
}

// The rows that only the larger pass had share the surprise, in proportion to their uncertainty.
void PassCosts::compare(const Pass& smaller, const Pass& larger) {
  const std::span added = std::span(growth_).subspan(smaller.rows + 1, larger.rows - smaller.rows);
  double expected = 1, variance = kTimingNoise * kTimingNoise;
  for (const Growth& growth : added) {
    expected *= 1 + growth.mean;
    variance += growth.variance;
  }
  const double surprise = std::log(larger.seconds / smaller.seconds / expected);
  // Another program may have taken the cores for a moment. So a large surprise counts only in part, and
  // leaves the estimates uncertain, so that it prevails if it recurs.
  const double limit = 2 * std::sqrt(variance);
  for (Growth& growth : added) {
    const double gain = growth.variance / variance;
    growth.mean = (1 + growth.mean) * std::exp(gain * std::clamp(surprise, -limit, limit)) - 1;
    if (std::abs(surprise) <= limit) growth.variance *= 1 - gain;
  }
}

// Chances fall along a draft, so taking tokens in the order of their chances always takes a draft's start.
DraftPlan plan_drafts(std::span<const Draft> drafts, int64_t room, const PassCosts& costs, double spent) {
  std::vector<std::pair<double, size_t>> ranked;
  for (size_t index = 0; index < drafts.size(); ++index) {
    for (const double chance : drafts[index].chances) ranked.emplace_back(chance, index);
  }
  const int64_t sequences = std::ssize(drafts), most = std::min(room, std::ssize(ranked));
  std::partial_sort(ranked.begin(), ranked.begin() + most, ranked.end(), std::greater());

  auto tokens = static_cast<double>(sequences);
  DraftPlan plan{std::vector<int64_t>(sequences), tokens / (costs.relative(sequences) + spent)};
  const double least = kLeastGain * plan.rate;
  int64_t best = 0;
  for (int64_t count = 1; count <= most; ++count) {
    tokens += ranked[count - 1].first;
    const double rate = tokens / (costs.relative(sequences + count) + spent);
    if (rate <= std::max(plan.rate, least)) continue;
    plan.rate = rate;
    best = count;
  }
  for (const auto& [chance, index] : std::span(ranked).first(best)) ++plan.lengths[index];
  return plan;
}

}  // namespace shoal::inference
