#include "shoal/core/layout/balance.h"

#include <algorithm>
#include <numeric>

namespace shoal::layout {

std::vector<int> balance(std::span<const double> costs, int workers) {
  std::vector<size_t> jobs(costs.size());
  std::iota(jobs.begin(), jobs.end(), 0);
  std::sort(jobs.begin(), jobs.end(),
            [&](size_t a, size_t b) { return std::pair(-costs[a], a) < std::pair(-costs[b], b); });
  std::vector<double> loads(workers);
  std::vector<int> assigned(costs.size());
  for (const size_t job : jobs) {
    const auto idlest = std::min_element(loads.begin(), loads.end());
    *idlest += costs[job];
    assigned[job] = static_cast<int>(idlest - loads.begin());
  }
  return assigned;
}

}  // namespace shoal::layout
