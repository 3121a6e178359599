#include "shoal/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <thread>
#include <utility>

#include "shoal/base/log.h"
#include "shoal/base/strings.h"

namespace shoal::hub {
namespace {

using namespace std::chrono_literals;

// Longer than the gap between two ranks starting, and shorter than pushing a model and running again.
constexpr auto kAgreementTime = 15s;

constexpr const char* kRemedy = "; set HF_HOME to a folder that can hold the download";

std::string folder_name(std::string repository) {
  if (const size_t slash = repository.find('/'); slash != std::string::npos) {
    repository.replace(slash, 1, "--");
  }
  return "models--" + repository;
}

void create_parent(const fs::path& file) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  require(!error, "cannot create ", file.parent_path(), ": ", error.message(), kRemedy);
}

// Held until the descriptor closes or the process dies. The file stays: removing it would let two processes
// lock two files of one name.
Descriptor lock(const fs::path& path, const std::string& purpose) {
  constexpr auto kPause = 20ms;
  constexpr int kTriesBeforeNote = 5s / kPause;
  create_parent(path);
  Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!file) reject("cannot write ", path, ": ", errno_text(), kRemedy);
  for (int tries = 1; ::flock(file.get(), LOCK_EX | LOCK_NB) != 0; ++tries) {
    if (errno != EWOULDBLOCK) reject("cannot lock ", path, ": ", errno_text(), kRemedy);
    if (tries == kTriesBeforeNote) log_info("waiting for another process to ", purpose);
    std::this_thread::sleep_for(kPause);
  }
  return file;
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

int64_t size_or(const fs::path& file, int64_t if_missing) {
  return fs::exists(file) ? static_cast<int64_t>(fs::file_size(file)) : if_missing;
}

void download_blob(Remote& remote, const RemoteFile& file, const fs::path& blob) {
  const fs::path partial = blob.string() + ".incomplete";
  create_parent(blob);
  const int64_t needed = file.size - size_or(partial, 0);
  const fs::space_info disk = fs::space(blob.parent_path());
  // Some network file systems report no capacity at all.
  require(disk.capacity == 0 || std::cmp_less_equal(needed, disk.available), file.name, " needs ",
          format_bytes(needed), ", but ", blob.parent_path(), " has ", format_bytes(disk.available), " free",
          kRemedy);
  remote.download(file, partial);
  fs::rename(partial, blob);
}

}  // namespace

ModelCache::ModelCache(const fs::path& root, const ModelName& name)
    : folder_(root / folder_name(name.repository)),
      locks_(root / ".locks" / folder_.filename()),
      revision_(name.revision) {}

fs::path ModelCache::revision_lock() const { return locks_ / concat("ref-", url_escape(revision_), ".lock"); }

std::optional<std::string> ModelCache::known_commit() const {
  return is_commit(revision_) ? revision_ : read_commit(folder_ / "refs" / revision_);
}

void ModelCache::record_commit(const std::string& commit) const {
  if (is_commit(revision_) || known_commit() == commit) return;
  const Descriptor held = lock(revision_lock(), "record a revision");
  const fs::path ref = folder_ / "refs" / revision_;
  create_parent(ref);
  write_file_atomically(ref, commit);
}

// The agreement is the lock file's contents. Each use renews it, so that it cannot lapse between two ranks.
std::string ModelCache::agree_on_commit(const std::string& proposed) const {
  if (is_commit(revision_)) return revision_;
  const fs::path path = revision_lock();
  if (!is_writable(path)) return proposed;
  const Descriptor held = lock(path, "choose a revision");
  const auto age = fs::file_time_type::clock::now() - fs::last_write_time(path);
  std::string commit =
      std::chrono::abs(age) < kAgreementTime ? read_commit(path).value_or(proposed) : proposed;
  File(path, File::Mode::Replace).write(commit);
  return commit;
}

void ModelCache::fetch(Remote& remote, const std::string& commit, const std::string& name) const {
  const fs::path link = snapshot(commit) / name;
  if (fs::exists(link)) return;
  const RemoteFile file = remote.describe(commit, name);
  const Descriptor held = lock(locks_ / (file.etag + ".lock"), "download " + name);
  if (fs::exists(link)) return;
  const fs::path blob = folder_ / "blobs" / file.etag;
  if (size_or(blob, -1) != file.size) download_blob(remote, file, blob);
  create_parent(link);
  // A link whose blob was deleted has just come back to life, and others may be reading through it.
  if (fs::exists(link)) return;
  fs::remove(link);
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link);
}

}  // namespace shoal::hub
