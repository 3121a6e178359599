#pragma once

#include "shoal/core/file.h"

// Replacing and removing checkpoints, so that a kill at any moment loses none and shows no part of one. Only
// the files that a manifest lists are ever removed; whatever else lies in the folder stays under its name.
// One rank calls these.
namespace shoal::checkpoint {

// Gives the checkpoint `staged` the name `target`, in the same parent.
void replace_checkpoint(const fs::path& target, const fs::path& staged);

// Leaves a link alone, and a folder that has no sound manifest.
void discard_checkpoint(const fs::path& folder);

// Completes or undoes whichever of those a kill interrupted in `parent`. The caller holds its save lock.
void recover_checkpoints(const fs::path& parent);

// For readers: if a kill left this checkpoint under a hidden name, it gets its own back.
void restore_if_hidden(const fs::path& folder);

// "PATH.kept", or with a number: for what is in the way of a save but is not Shoal's to remove.
fs::path free_name_beside(const fs::path& path);

}  // namespace shoal::checkpoint
