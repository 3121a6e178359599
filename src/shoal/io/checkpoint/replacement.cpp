#include "shoal/io/checkpoint/replacement.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>
#include <set>
#include <vector>

#include "shoal/core/log.h"
#include "shoal/io/checkpoint/folder_lock.h"
#include "shoal/io/checkpoint/manifest.h"

namespace shoal::checkpoint {
namespace {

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
