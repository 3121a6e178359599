#include "shoal/io/checkpoint/staging.h"

#include <algorithm>

#include "shoal/core/error.h"
#include "shoal/io/checkpoint/replacement.h"

namespace shoal::checkpoint {
namespace {

constexpr const char* kIncoming = ".shoal-incoming";

// The staging folder gets this name once its files are complete. An empty file NAME.remove in it means that
// the parent's NAME must be removed.
constexpr const char* kReady = ".shoal-ready";
constexpr const char* kRemove = ".remove";

// Each step removes one file from kReady, so that this can be repeated after a kill.
void move_ready_files(const fs::path& parent) {
  const fs::path ready = parent / kReady;
  if (!fs::is_directory(fs::symlink_status(ready))) return;
  std::vector<fs::path> names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(ready)) {
    if (!entry.is_directory()) names.push_back(entry.path().lexically_relative(ready));
  }
  std::ranges::sort(names, {}, [](const fs::path& name) {
    const bool removes = name.extension() == kRemove;
    const fs::path file = removes ? name.stem() : name;
    const bool is_config = file == "config.json" || file == "adapter_config.json";
    return std::pair(!removes, removes != is_config);
  });
  for (const fs::path& name : names) {
    const fs::path folder = parent / name.parent_path();
    require(
        !name.has_parent_path() || fs::weakly_canonical(folder) == fs::canonical(parent) / name.parent_path(),
        folder, " is a link, so the files of ", ready, " cannot move there; remove it and try again");
    if (name.extension() == kRemove) {
      fs::remove(folder / name.stem());
      std::error_code not_empty;
      if (name.has_parent_path()) fs::remove(folder, not_empty);
      fs::remove(ready / name);
    } else {
      fs::create_directories(folder);
      fs::rename(ready / name, parent / name);
    }
  }
  sync_directory(parent);
  fs::remove_all(ready);
}

void recover_saves(const fs::path& parent) {
  fs::remove_all(parent / kIncoming);
  move_ready_files(parent);
  recover_checkpoints(parent);
}

}  // namespace

Staging::Staging(const fs::path& parent, comm::Communicator& world)
    : path_(parent / kIncoming), world_(world) {
  if (world.rank() == 0) {
    fs::create_directories(parent);
    lock_.emplace(parent, FolderLock::Purpose::Save);
    recover_saves(parent);
    fs::create_directory(path_);
  }
  world.barrier("start of a save");
}

Staging::~Staging() {
  // Every rank tries, since a rank that failed may be the only one to reach this destructor.
  std::error_code ignored;
  if (clears_) fs::remove_all(path_, ignored);
}

template <typename Publish>
void Staging::publish_with(const Publish& publish) {
  // From here only rank 0 may remove the folder. Another rank could empty it during the rename.
  clears_ = world_.rank() == 0;
  world_.barrier("files of a save");
  if (world_.rank() == 0) publish(path_.parent_path());
  clears_ = false;
  lock_.reset();
  world_.barrier("end of a save");
}

void Staging::publish_as(const std::string& name) {
  publish_with([&](const fs::path& parent) {
    sync_directory(path_);
    replace_checkpoint(parent / name, path_);
  });
}

void Staging::publish_files(const std::vector<fs::path>& obsolete) {
  publish_with([&](const fs::path& parent) {
    for (const fs::path& file : obsolete) {
      const fs::path note = (path_ / file.lexically_relative(parent)).concat(kRemove);
      fs::create_directories(note.parent_path());
      File(note, File::Mode::Replace).sync();
    }
    sync_directory(path_);
    fs::rename(path_, parent / kReady);
    sync_directory(parent);
    move_ready_files(parent);
  });
}

void Staging::recover(const fs::path& parent) {
  if (!fs::is_directory(parent)) return;
  const FolderLock lock(parent, FolderLock::Purpose::Save);
  recover_saves(parent);
}

void Staging::complete_files(const fs::path& parent) {
  if (!fs::exists(parent / kReady)) return;
  const FolderLock lock(parent, FolderLock::Purpose::Save);
  move_ready_files(parent);
}

}  // namespace shoal::checkpoint
