#pragma once

#include <cstdint>

namespace shoal::engine {

class TrainEngine;

// Moves this rank's masters, optimizer state or both from its GPU to host memory, so that other work can have
// the room. The engine still trains, by copying each chunk to and fro. Returns the bytes that moved.
int64_t park(TrainEngine& engine, bool masters, bool states);

// Brings back whatever is parked.
int64_t unpark(TrainEngine& engine);

}  // namespace shoal::engine
