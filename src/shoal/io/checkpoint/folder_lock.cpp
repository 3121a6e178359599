#include "shoal/io/checkpoint/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>

#include "shoal/core/error.h"

namespace shoal::checkpoint {
namespace {

constexpr const char* kRunLock = ".shoal-lock";
constexpr const char* kSaveLock = ".shoal-save-lock";

bool has_name(const Descriptor& file, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file.get(), &opened) == 0 && ::stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

std::atomic<const char*> held_run_lock = nullptr;

// A run catches no signals while it loads, so one would end the process without running any destructor. The
// signal still does, after removing the file. A signal that is already caught or ignored is left alone.
void remove_on_fatal_signal(const fs::path& path) {
  held_run_lock = path.c_str();
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    if (::sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = [](int caught) {
      if (const char* file = held_run_lock.exchange(nullptr)) ::unlink(file);
      std::signal(caught, SIG_DFL);
      std::raise(caught);
    };
    ::sigaction(signal, &action, nullptr);
  }
}

}  // namespace

FolderLock::FolderLock(const fs::path& folder, Purpose purpose)
    : path_(folder / (purpose == Purpose::Run ? kRunLock : kSaveLock)) {
  // A holder removes the file when it finishes, so the file that was just locked may be gone. If so, retry.
  constexpr int kMostAttempts = 100;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    // NFS grants an exclusive lock only on a file that is open for writing.
    file_ = Descriptor(::open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
    if (!file_) return;  // The first real write will say what is wrong with the folder.
    if (::flock(file_.get(), purpose == Purpose::Run ? LOCK_EX | LOCK_NB : LOCK_EX) != 0) {
      if (errno == EINTR) continue;
      require(errno != EWOULDBLOCK, "another run is writing to ", folder,
              "; stop it, or name another folder");
      return;
    }
    if (!has_name(file_, path_)) continue;
    if (purpose == Purpose::Run) remove_on_fatal_signal(path_);
    return;
  }
}

FolderLock::~FolderLock() {
  if (held_run_lock == path_.c_str()) held_run_lock = nullptr;
  if (file_) ::unlink(path_.c_str());
}

}  // namespace shoal::checkpoint
