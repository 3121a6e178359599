#pragma once

#include <functional>

#include "shoal/core/file.h"
#include "shoal/io/hub/remote.h"

namespace shoal::hub {

inline constexpr const char* kCacheRemedy = "; set HF_HOME to a folder that can hold the download";

// A name beside `file` that no other process uses, for writing what will then be renamed to it.
fs::path private_name(const fs::path& file);

// Downloads into a private file, checks its hash and renames it to `blob`. It continues from what an earlier
// download has left, and removes that. Another process may be doing the same: `is_cached` says whether that
// one has finished, which makes this one's failure harmless.
void download_blob(Remote& remote, const RemoteFile& file, const fs::path& blob,
                   const std::function<bool()>& is_cached);

}  // namespace shoal::hub
