#include "shoal/backend/comm/traffic.h"

#include <atomic>

namespace shoal::comm {
namespace {

std::atomic<int64_t> sent_bytes = 0;

}  // namespace

void count_sent(int64_t bytes) { sent_bytes += bytes; }

int64_t bytes_sent() { return sent_bytes; }

}  // namespace shoal::comm
