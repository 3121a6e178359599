#pragma once

#include <memory>

#include "shoal/comm/local/rendezvous.h"
#include "shoal/comm/transport.h"

namespace shoal::comm {

// Meets the other ranks of this host, and runs collectives of any size through a small region that they
// share.
std::unique_ptr<Transport> shared_memory_transport(const Meeting& meeting);

}  // namespace shoal::comm
