#include "shoal/io/checkpoint/staging.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>
#include <set>
#include <vector>

#include "shoal/core/error.h"
#include "shoal/core/log.h"
#include "shoal/io/checkpoint/folder_lock.h"
#include "shoal/io/checkpoint/manifest.h"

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

// Prefixes of a checkpoint's temporary names. A spare is complete, and takes the real name if that is free. A
// discarded one is being deleted.
constexpr std::string_view kSpare = ".shoal-spare-";
constexpr std::string_view kDiscarded = ".shoal-discarded-";

fs::path hidden(const fs::path& folder, std::string_view prefix) {
  return folder.parent_path() / concat(prefix, folder.filename().string());
}

bool is_present(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

std::vector<fs::path> entries_of(const fs::path& folder) { return {fs::directory_iterator(folder), {}}; }

// The manifest is removed last, so that this can be repeated after a kill.
void remove_listed_files(const fs::path& folder) {
  std::set<fs::path> listed;
  const std::optional<Json> manifest = read_manifest(folder);
  if (manifest) {
    for (const Json& file : manifest->at("files")) listed.insert(folder / file.value("name", ""));
  }
  for (const fs::path& entry : std::vector<fs::path>(fs::recursive_directory_iterator(folder), {})) {
    // A script that saves under the tag of a DeepSpeed checkpoint means to replace that too.
    const bool is_deepspeeds = !manifest && entry.filename().string().ends_with("_states.pt");
    if (!listed.contains(entry) && !is_deepspeeds) continue;
    fs::remove(entry);
    std::error_code not_empty;
    if (entry.parent_path() != folder) fs::remove(entry.parent_path(), not_empty);
  }
  if (manifest) fs::remove(folder / kManifestName);
}

// Whether moving `entry` into `folder` leaves the meaning of the checkpoint there unchanged.
bool can_join(const fs::path& entry, const fs::path& folder) {
  const std::string name = entry.filename();
  return !is_present(folder / name) && name.find(".safetensors") == std::string::npos &&
         name != "config.json" && name != "adapter_config.json";
}

// Deletes the discarded copy of `folder`, and moves the files that are not Shoal's to a visible place.
void delete_discarded(const fs::path& folder) {
  const fs::path old = hidden(folder, kDiscarded);
  if (fs::is_symlink(old)) return fs::rename(old, free_name_beside(folder));
  remove_listed_files(old);
  std::vector<fs::path> rest = entries_of(old);
  // NFS renames a deleted file to .nfs* while it is open, which keeps the folder. A later save removes it.
  std::erase_if(rest, [](const fs::path& entry) { return entry.filename().string().starts_with(".nfs"); });
  if (!rest.empty() && !is_present(folder)) return fs::rename(old, folder);
  if (!std::ranges::all_of(rest, [&](const fs::path& entry) { return can_join(entry, folder); })) {
    const fs::path kept = free_name_beside(folder);
    fs::rename(old, kept);
    return log_warning(folder, " held files that no manifest lists, so they are now in ", kept);
  }
  for (const fs::path& entry : rest) fs::rename(entry, folder / entry.filename());
  std::error_code still_open;
  fs::remove(old, still_open);
}

void recover_spare(const fs::path& folder) {
  if (!is_present(folder)) return fs::rename(hidden(folder, kSpare), folder);
  fs::rename(hidden(folder, kSpare), hidden(folder, kDiscarded));
  delete_discarded(folder);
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

fs::path free_name_beside(const fs::path& path) {
  fs::path name = concat(path.string(), ".kept");
  for (int number = 2; is_present(name); ++number) name = concat(path.string(), ".kept-", number);
  return name;
}

void replace_checkpoint(const fs::path& target, const fs::path& staged) {
  if (!is_present(target)) {
    fs::rename(staged, target);
    return sync_directory(target.parent_path());
  }
  const fs::path spare = hidden(target, kSpare);
  fs::rename(staged, spare);
  if (::renameat2(AT_FDCWD, spare.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) {
    sync_directory(target.parent_path());
    return recover_spare(target);
  }
  // Some file systems, such as NFS, cannot exchange two names, so the target is missing for a moment.
  fs::rename(target, hidden(target, kDiscarded));
  fs::rename(spare, target);
  sync_directory(target.parent_path());
  delete_discarded(target);
}

void discard_checkpoint(const fs::path& folder) {
  if (fs::is_symlink(folder) || !read_manifest(folder)) return;
  fs::rename(folder, hidden(folder, kDiscarded));
  delete_discarded(folder);
}

void recover_checkpoints(const fs::path& parent) {
  // Spares come first, so that a discarded folder cannot take the name of a complete checkpoint.
  for (const std::string_view prefix : {kSpare, kDiscarded}) {
    for (const fs::path& entry : entries_of(parent)) {
      const std::string name = entry.filename();
      if (!name.starts_with(prefix) || name == prefix) continue;
      (prefix == kSpare ? recover_spare : delete_discarded)(parent / name.substr(prefix.size()));
    }
  }
}

void restore_if_hidden(const fs::path& folder) {
  const fs::path named = (fs::absolute(folder) / "").parent_path();  // Drops a trailing slash.
  const auto is_hidden = [&] { return !is_present(named) && is_present(hidden(named, kSpare)); };
  if (!is_hidden()) return;
  const FolderLock lock(named.parent_path(), FolderLock::Purpose::Save);
  if (is_hidden()) recover_spare(named);  // A live job may have finished its save meanwhile.
}

}  // namespace shoal::checkpoint
