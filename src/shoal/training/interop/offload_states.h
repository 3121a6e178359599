#pragma once

#include <cstdint>

namespace shoal::interop {

class WrappedModel;

// Moves this rank's masters, optimizer state or both from its GPU to host memory, to free it for other work.
// The engine still trains, by copying each chunk to the GPU and back. Returns the bytes that moved.
int64_t offload_states(WrappedModel& model, bool masters, bool states);

// Brings back whatever offload_states has moved.
int64_t reload_states(WrappedModel& model);

}  // namespace shoal::interop
