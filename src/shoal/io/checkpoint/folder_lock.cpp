#include "shoal/io/checkpoint/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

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
    if (has_name(file_, path_)) return;
  }
}

FolderLock::~FolderLock() {
  if (file_) ::unlink(path_.c_str());
}

}  // namespace shoal::checkpoint
