#pragma once

#include <span>
#include <vector>

namespace shoal::layout {

// Returns a worker for each job, so that the workers' total costs are about equal. Jobs are taken in order
// of falling cost, and each goes to the least loaded worker. Every rank computes the same assignment.
std::vector<int> balance(std::span<const double> costs, int workers);

}  // namespace shoal::layout
