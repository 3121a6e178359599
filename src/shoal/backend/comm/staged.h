#pragma once

#include "shoal/backend/comm/communicator.h"

namespace shoal::comm {

// Wraps a group that works on `device` so that it accepts tensors on any device, by copying them there and
// back. A group of one rank skips those copies.
std::shared_ptr<Communicator> staged_on(at::Device device, std::shared_ptr<Communicator> group);

}  // namespace shoal::comm
