#pragma once

#include <atomic>
#include <cstdint>

namespace shoal::comm {

// The training step that this process is in, from 1, or else 0. Only errors read it, to say when a rank
// failed.
inline std::atomic<int64_t> current_step = 0;

}  // namespace shoal::comm
