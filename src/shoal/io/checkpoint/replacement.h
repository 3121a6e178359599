#pragma once

#include "shoal/core/file.h"

// Replaces and removes checkpoints so that a kill at any moment neither loses one nor exposes a partial one.
// Only files that a manifest lists are removed, so the user's own files are kept. One rank calls these.
namespace shoal::checkpoint {

// Renames `staged` to `target`, in the same parent, and removes the checkpoint that had that name.
void replace_checkpoint(const fs::path& target, const fs::path& staged);

// Removes a checkpoint, unless it is a symlink or has no valid manifest.
void discard_checkpoint(const fs::path& folder);

// Finishes or undoes the interrupted replacements and removals in `parent`. The caller holds its save lock.
void recover_checkpoints(const fs::path& parent);

// Called before reading. If a kill left this checkpoint under its temporary name, renames it back.
void restore_if_hidden(const fs::path& folder);

// An unused name such as "PATH.kept", for a user's file that is in the way of a save.
fs::path free_name_beside(const fs::path& path);

}  // namespace shoal::checkpoint
