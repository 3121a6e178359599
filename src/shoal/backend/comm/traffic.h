#pragma once

#include <cstdint>

// What this process sends to other ranks through host memory or the network, counted once for each receiver.
namespace shoal::comm {

// For transports, on any thread.
void count_sent(int64_t bytes);

int64_t bytes_sent();

}  // namespace shoal::comm
