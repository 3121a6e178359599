#pragma once

#include <string>

#include "shoal/backend/comm/communicator.h"

// A run that was stopped leaves checkpoints that are newer than the model in its folder, if there is one.
namespace shoal::models {

// The file that marks such a folder. Writing the final model removes it.
inline constexpr const char* kUnfinishedNote = "UNFINISHED.txt";

// Call it before a checkpoint appears in the run's `folder`.
void note_newer_checkpoints(const fs::path& folder);

// If `name` is the folder of an unfinished run, warns and returns its newest checkpoint. Otherwise returns
// `name`. Collective.
std::string newest_weights(const std::string& name, comm::Communicator& ranks);

}  // namespace shoal::models
