#pragma once

#include <memory>

#include "shoal/backend/comm/exchange.h"
#include "shoal/backend/comm/transport.h"

namespace shoal::comm {

// Implements collectives of any size as a series of rounds on `exchange`. The order of the arithmetic does
// not depend on where the ranks are, so several hosts give the same bits as one.
std::unique_ptr<Transport> collectives_over(std::unique_ptr<Exchange> exchange);

}  // namespace shoal::comm
