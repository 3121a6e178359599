#pragma once

#include <string>

#include "shoal/backend/comm/communicator.h"

// A run that was stopped leaves checkpoints that are newer than the model in its folder, if there is one.
namespace shoal::models {

// The file that says so. The next result removes it.
inline constexpr const char* kUnfinishedNote = "UNFINISHED.txt";

// Call it before a checkpoint appears in the run's `folder`.
void note_newer_checkpoints(const fs::path& folder);

// For a model that the user named: the newest checkpoint, with a warning, if `name` is the folder of an
// unfinished run, and otherwise `name`. Collective.
std::string newest_weights(const std::string& name, comm::Communicator& ranks);

}  // namespace shoal::models
