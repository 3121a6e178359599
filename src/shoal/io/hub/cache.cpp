#include "shoal/io/hub/cache.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <fstream>

#include "shoal/io/hub/blob.h"
#include "shoal/io/hub/cache_lock.h"

namespace shoal::hub {
namespace {

using namespace std::chrono_literals;

// Longer than the gap between the starts of two ranks, but shorter than pushing a model and rerunning.
constexpr auto kAgreementTime = 15s;

std::string folder_name(std::string repository) {
  if (const size_t slash = repository.find('/'); slash != std::string::npos) {
    repository.replace(slash, 1, "--");
  }
  return "models--" + repository;
}

void create_parent(const fs::path& file) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  require(!error, "cannot create ", file.parent_path(), ": ", error.message(), kCacheRemedy);
}

// Whether the file could be written, or else created along with its missing folders.
bool is_writable(const fs::path& path) {
  if (::access(path.c_str(), W_OK) == 0) return true;
  return errno == ENOENT && is_writable(fs::absolute(path).parent_path());
}

std::optional<std::string> read_commit(const fs::path& file) {
  if (!fs::is_regular_file(file)) return std::nullopt;
  std::string commit = read_file(file);
  commit.erase(commit.find_last_not_of("\r\n") + 1);
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

bool has_size(const fs::path& file, int64_t size) {
  std::error_code error;
  return fs::file_size(file, error) == static_cast<uintmax_t>(size) && !error;
}

// Readers see the old file or the new one, however many processes do this at once.
void replace_file(const fs::path& file, const std::function<void(const fs::path&)>& create) {
  create_parent(file);
  const fs::path partial = temporary_name(file);
  try {
    create(partial);
    fs::rename(partial, file);
  } catch (...) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw;
  }
}

}  // namespace

ModelCache::ModelCache(const Settings& settings, const ModelName& name)
    : folder_(settings.cache / folder_name(name.repository)),
      locks_(settings.cache / ".locks" / folder_.filename()),
      revision_(name.revision),
      uses_links_(settings.uses_links) {}

fs::path ModelCache::revision_lock() const { return locks_ / concat("ref-", url_escape(revision_), ".lock"); }

std::optional<std::string> ModelCache::known_commit() const {
  return is_commit(revision_) ? revision_ : read_commit(folder_ / "refs" / revision_);
}

void ModelCache::record_commit(const std::string& commit) const {
  const fs::path ref = folder_ / "refs" / revision_;
  if (is_commit(revision_) || known_commit() == commit || !is_writable(ref.parent_path())) return;
  replace_file(ref, [&](const fs::path& partial) { File(partial, File::Mode::Replace).write(commit); });
}

// The chosen commit is stored in the lock file. Each use rewrites it, so it cannot expire between two ranks.
std::string ModelCache::agree_on_commit(const std::string& proposed) const {
  if (is_commit(revision_)) return revision_;
  const fs::path path = revision_lock();
  if (!is_writable(path)) return proposed;
  const CacheLock held(path, "choose a revision");
  const auto age = fs::file_time_type::clock::now() - fs::last_write_time(path);
  std::string commit =
      std::chrono::abs(age) < kAgreementTime ? read_commit(path).value_or(proposed) : proposed;
  File(path, File::Mode::Replace).write(commit);
  return commit;
}

bool ModelCache::can_store(const std::string& commit) const {
  return is_writable(snapshot(commit)) && is_writable(folder_ / "blobs");
}

bool ModelCache::knows_of(const std::string& commit, const std::string& name) const {
  return fs::exists(snapshot(commit) / name) || fs::exists(folder_ / ".no_exist" / commit / name);
}

// The marker only saves a request, so errors are ignored.
void ModelCache::record_absence(const std::string& commit, const std::string& name) const {
  if (knows_of(commit, name)) return;
  const fs::path marker = folder_ / ".no_exist" / commit / name;
  std::error_code ignored;
  fs::create_directories(marker.parent_path(), ignored);
  std::ofstream(marker).close();
}

void ModelCache::fetch(Remote& remote, const std::string& commit, const std::string& name) const {
  const fs::path target = snapshot(commit) / name;
  if (fs::exists(target)) return;
  require(can_store(commit), "cannot write ", name, " to ", folder_, ", which is read-only", kCacheRemedy);
  const RemoteFile file = remote.describe(commit, name);
  const CacheLock held(locks_ / (file.etag + ".lock"), "download " + name);
  const fs::path blob = folder_ / "blobs" / file.etag;
  // Check the blob first, since without symlinks another process may move it to the target in between.
  const auto is_cached = [&] { return has_size(blob, file.size) || fs::exists(target); };
  const bool is_new = !is_cached();
  if (is_new) {
    create_parent(blob);
    download_blob(remote, file, blob, is_cached);
  }
  try {
    put_in_snapshot(blob, target, is_new);
  } catch (const fs::filesystem_error&) {
    if (!fs::exists(target)) throw;
  }
}

void ModelCache::put_in_snapshot(const fs::path& blob, const fs::path& file, bool blob_is_new) const {
  // A dangling symlink may have become valid now that its blob has been downloaded again.
  if (fs::exists(file)) return;
  replace_file(file, [&](const fs::path& partial) {
    std::error_code no_links;
    if (uses_links_) fs::create_symlink(blob.lexically_relative(file.parent_path()), partial, no_links);
    if (uses_links_ && !no_links) return;
    // An existing blob must stay, since other snapshots may link to it.
    blob_is_new ? fs::rename(blob, partial) : fs::copy(blob, partial);
  });
}

}  // namespace shoal::hub
