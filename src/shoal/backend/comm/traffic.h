#pragma once

#include <atomic>
#include <cstdint>

namespace shoal::comm {

// The bytes that this process has sent through shared memory or the network, counted once for each receiver.
inline std::atomic<int64_t> sent_bytes = 0;

inline int64_t bytes_sent() { return sent_bytes; }

}  // namespace shoal::comm
