#pragma once

#include <atomic>
#include <cstdint>

namespace shoal::comm {

// The current training step, counted from 1, or 0 outside training. Only error messages read it.
inline std::atomic<int64_t> current_step = 0;

}  // namespace shoal::comm
