#pragma once

#include <span>
#include <vector>

namespace shoal::layout {

// A worker for each job: the costliest jobs first, each to whoever has least so far.
std::vector<int> balance(std::span<const double> costs, int workers);

}  // namespace shoal::layout
