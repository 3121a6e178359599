#include "shoal/io/swap/swap_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/core/strings.h"

namespace shoal::swap {
namespace {

Descriptor open_nameless(const fs::path& folder) {
  Descriptor file(::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (file || (errno != EOPNOTSUPP && errno != EISDIR)) return file;
  // Network file systems lack O_TMPFILE.
  std::string path = folder / "shoal-swap-XXXXXX";
  file = Descriptor(::mkostemp(path.data(), O_CLOEXEC));
  if (file) ::unlink(path.c_str());
  return file;
}

template <typename Byte, typename Call>
void transfer(const char* verb, const fs::path& folder, int64_t offset, std::span<Byte> rest,
              const Call& call) {
  while (!rest.empty()) {
    const ssize_t moved = call(rest.data(), rest.size(), offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) {
      fail("cannot ", verb, " the swap file in ", folder, " at byte ", offset, ": ",
           moved < 0 ? errno_text() : "it ends there", ". Check that disk, or give another \"nvme_path\"");
    }
    rest = rest.subspan(moved);
    offset += moved;
  }
}

}  // namespace

SwapFile::SwapFile(fs::path folder) : folder_(std::move(folder)) {
  std::error_code problem;
  fs::create_directories(folder_, problem);
  descriptor_ = open_nameless(folder_);
  if (!descriptor_) {
    const std::string reason = problem ? problem.message() : errno_text();
    reject("cannot make a swap file in ", folder_, ": ", reason, "; give \"nvme_path\" a writable folder");
  }
  if (::fcntl(descriptor_.get(), F_SETFL, O_DIRECT) != 0) {
    log_warning(folder_, " has no direct I/O, so swapping goes through the page cache");
  }
}

int64_t SwapFile::reserve(int64_t bytes) { return std::exchange(size_, size_ + round_up(bytes, kAlignment)); }

void SwapFile::secure_space() {
  if (size_ == 0) return;
  const auto free = static_cast<int64_t>(fs::space(folder_).available);
  const auto refuse = [&](const std::string& reason) {
    reject("the swap file in ", folder_, " needs ", format_bytes(size_), " for each rank, but ", reason,
           ". Make room, or give another \"nvme_path\"");
  };
  // Check first, since a failing fallocate fills the disk for other users before it gives up.
  if (size_ > free) refuse(concat("only ", format_bytes(free), " are free"));
  if (::fallocate(descriptor_.get(), 0, 0, size_) == 0) return;
  if (errno == EOPNOTSUPP && ::ftruncate(descriptor_.get(), size_) == 0) return;
  refuse("the file system says: " + errno_text());
}

void SwapFile::read(int64_t offset, std::span<std::byte> into) const {
  transfer("read", folder_, offset, into, [&](std::byte* bytes, size_t count, off_t at) {
    return ::pread(descriptor_.get(), bytes, count, at);
  });
}

void SwapFile::write(int64_t offset, std::span<const std::byte> bytes) const {
  transfer("write", folder_, offset, bytes, [&](const std::byte* some, size_t count, off_t at) {
    return ::pwrite(descriptor_.get(), some, count, at);
  });
}

}  // namespace shoal::swap
