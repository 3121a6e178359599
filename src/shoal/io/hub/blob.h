#pragma once

#include <functional>

#include "shoal/core/file.h"
#include "shoal/io/hub/remote.h"

// Downloads one file's contents into the cache's blobs/ folder, resuming and verifying it.
namespace shoal::hub {

inline constexpr const char* kCacheRemedy = "; set HF_HOME to a folder that can hold the download";

// A unique temporary name beside `file`, to write to and then rename.
fs::path temporary_name(const fs::path& file);

// Downloads to a temporary file, checks its hash and renames it to `blob`. It resumes from the partial files
// of earlier downloads, and removes them. If it fails while `is_cached` says that another process has
// finished the same download, the failure is ignored.
void download_blob(Remote& remote, const RemoteFile& file, const fs::path& blob,
                   const std::function<bool()>& is_cached);

}  // namespace shoal::hub
