#pragma once

#include "shoal/backend/comm/communicator.h"

namespace shoal::comm {

// Lets a group that works on `device` take tensors from anywhere, by copying them there and back. A group of
// one copies nothing out_of_place.
std::shared_ptr<Communicator> staged_on(at::Device device, std::shared_ptr<Communicator> group);

}  // namespace shoal::comm
