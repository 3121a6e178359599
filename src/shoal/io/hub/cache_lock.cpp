#include "shoal/io/hub/cache_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "shoal/core/log.h"

namespace shoal::hub {
namespace {

using namespace std::chrono_literals;

constexpr auto kLockPause = 20ms;
constexpr int kTriesBeforeNote = 5s / kLockPause;
constexpr auto kHeartbeat = 500ms;
constexpr int kTriesBeforeTakeover = 5s / kLockPause;

// Opening the file makes NFS refresh its cached modification time.
std::pair<int64_t, int64_t> time_of_last_touch(const fs::path& marker) {
  const Descriptor file(::open(marker.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  ::fstat(file.get(), &status);
  return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void touch_until_stopped(const std::stop_token& stop, const fs::path& marker) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  while (!never.wait_for(lock, stop, kHeartbeat, [&] { return stop.stop_requested(); })) {
    ::utimensat(AT_FDCWD, marker.c_str(), nullptr, 0);
  }
}

}  // namespace

// The lock file is never removed, since two processes could then lock different files with the same name.
CacheLock::CacheLock(const fs::path& path, const std::string& purpose) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  file_ = Descriptor(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!file_) file_ = Descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file_) return;

  const fs::path marker = path.string() + ".soft";
  std::pair<int64_t, int64_t> last_touch;
  int tries_since_touch = 0;
  for (int tries = 1; ::flock(file_.get(), LOCK_EX | LOCK_NB) != 0; ++tries) {
    if (errno != EWOULDBLOCK) {
      if (try_marker(marker)) return;
      // Staleness is measured in tries, because the hosts' clocks may disagree.
      const auto touch = time_of_last_touch(marker);
      tries_since_touch = std::exchange(last_touch, touch) == touch ? tries_since_touch + 1 : 0;
      if (tries_since_touch >= kTriesBeforeTakeover && !fs::remove(marker, ignored) && ignored) return;
    }
    if (tries == kTriesBeforeNote) log_info("waiting for another process to ", purpose);
    std::this_thread::sleep_for(kLockPause);
  }
}

// False if another process owns the marker. If none can be created, there is nothing to wait for.
bool CacheLock::try_marker(const fs::path& marker) {
  const Descriptor made(::open(marker.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!made) return errno != EEXIST;
  marker_ = marker;
  heartbeat_ = std::jthread(touch_until_stopped, marker);
  return true;
}

CacheLock::~CacheLock() {
  std::error_code ignored;
  if (!marker_.empty()) fs::remove(marker_, ignored);
}

}  // namespace shoal::hub
