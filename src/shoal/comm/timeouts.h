#pragma once

#include <chrono>

namespace shoal::comm {

struct Timeouts {
  std::chrono::seconds join{300};    // For all ranks to start.
  std::chrono::seconds stall{1800};  // For a living rank to make its call. Zero is no limit.
  std::chrono::seconds link{60};     // For any sign of life from another host.
};

}  // namespace shoal::comm
