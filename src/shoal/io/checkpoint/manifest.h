#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/json.h"
#include "shoal/io/checkpoint/checksum.h"

// docs/checkpoints.md specifies the format.
namespace shoal::checkpoint {

inline constexpr int kFormatVersion = 1;
inline constexpr const char* kManifestName = "manifest.json";

// Lists every file of the folder beside `state`. Files without a record yet are read to make one.
void write_manifest(const fs::path& folder, const Json& state, std::vector<FileRecord> known);

// Nothing if it is missing or damaged. The files that it lists are not checked.
std::optional<Json> read_manifest(const fs::path& folder);

// Whether the manifest of `folder` lists a file with this name and these contents.
bool manifest_lists(const fs::path& folder, const FileRecord& file);

struct Inspection {
  std::optional<std::string> damage;  // Names the file and what is wrong with it.
  Json state;                         // Only if there is no damage.
};

// Checks every byte of a checkpoint, with the files dealt to the ranks. Collective, with the same result on
// all. A whole checkpoint of a later format is an InputError.
Inspection inspect(const fs::path& folder, comm::Communicator& world);

// One of Shoal's, sound or not.
bool has_manifest(const fs::path& folder);

// By its manifest or, should that be damaged, by its name and place.
bool is_checkpoint(const fs::path& folder);

// A checkpoint's state, or an InputError if it is missing or damaged. Collective.
Json verify(const fs::path& folder, comm::Communicator& world);

// The same for a folder that the user named as a model, which may be no checkpoint at all.
std::optional<Json> verify_if_checkpoint(const fs::path& folder, comm::Communicator& world);

}  // namespace shoal::checkpoint
