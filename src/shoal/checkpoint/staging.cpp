#include "shoal/checkpoint/staging.h"

#include <fcntl.h>

#include <cstdio>
#include <vector>

namespace shoal::checkpoint {
namespace {

constexpr const char* kIncoming = ".shoal-incoming";
constexpr const char* kOutgoing = ".shoal-outgoing";

// The old folder keeps its name until the new one has it. On a file system that cannot exchange two names,
// such as NFS, neither has it between two renames.
void replace_folder(const fs::path& target, const fs::path& staged) {
  if (::renameat2(AT_FDCWD, staged.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) return;
  const fs::path aside = target.parent_path() / kOutgoing;
  if (fs::exists(target)) fs::rename(target, aside);
  try {
    fs::rename(staged, target);
  } catch (const fs::filesystem_error&) {
    if (fs::exists(aside)) fs::rename(aside, target);
    throw;
  }
}

}  // namespace

Staging::Staging(const fs::path& parent, comm::Communicator& world)
    : path_(parent / kIncoming), world_(world) {
  if (world.rank() == 0) {
    clear_leftovers(parent);
    fs::create_directories(path_);
  }
  world.barrier("start of a save");
}

Staging::~Staging() {
  // Every rank tries, since the one that failed may be the only one to get this far.
  std::error_code ignored;
  if (clears_) fs::remove_all(path_, ignored);
}

void Staging::publish_as(const std::string& name) {
  // From here only rank 0 may touch the folder: a rank that cleared it now could gut it during the rename.
  clears_ = world_.rank() == 0;
  world_.barrier("files of a save");
  if (world_.rank() == 0) {
    const fs::path parent = path_.parent_path();
    sync_directory(path_);
    replace_folder(parent / name, path_);
    sync_directory(parent);
    clear_leftovers(parent);
  }
  clears_ = false;
  world_.barrier("end of a save");
}

void Staging::publish_files(const std::string& last) {
  clears_ = world_.rank() == 0;
  world_.barrier("files of a save");
  if (world_.rank() == 0) {
    const fs::path parent = path_.parent_path();
    fs::remove(parent / last);
    for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(path_), {})) {
      if (entry.filename() == last) continue;
      if (fs::is_directory(entry)) fs::remove_all(parent / entry.filename());
      fs::rename(entry, parent / entry.filename());
    }
    fs::rename(path_ / last, parent / last);
    fs::remove(path_);
    sync_directory(parent);
  }
  clears_ = false;
  world_.barrier("end of a save");
}

void Staging::discard(const fs::path& folder) {
  const fs::path hidden = folder.parent_path() / kOutgoing;
  fs::remove_all(hidden);
  fs::rename(folder, hidden);
  fs::remove_all(hidden);
}

void Staging::clear_leftovers(const fs::path& parent) {
  for (const char* name : {kIncoming, kOutgoing}) fs::remove_all(parent / name);
}

}  // namespace shoal::checkpoint
