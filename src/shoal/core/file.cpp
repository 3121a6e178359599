#include "shoal/core/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "shoal/core/encoding.h"
#include "shoal/core/strings.h"

namespace shoal {
namespace {

int open_flags(File::Mode mode) {
  if (mode == File::Mode::Read) return O_RDONLY;
  return O_WRONLY | O_CREAT | (mode == File::Mode::Replace ? O_TRUNC : O_APPEND);
}

}  // namespace

Descriptor::Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

File::File(fs::path path, Mode mode)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), open_flags(mode) | O_CLOEXEC, 0666)) {
  if (!descriptor_) reject("cannot ", mode == Mode::Read ? "read " : "write ", path_, ": ", errno_text());
  require(!fs::is_directory(path_), path_, " is a folder; name a file");
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor(), &status) != 0) fail("cannot read ", path_, ": ", errno_text());
  return status.st_size;
}

void File::read_at(int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = ::pread(descriptor(), into.data(), into.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read ", path_, ": ", errno_text());
    ensure(count > 0, path_, " ends at byte ", offset, ", earlier than it should; it was cut or changed");
    into = into.subspan(count);
    offset += count;
  }
}

void File::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot write ", path_, ": ", errno_text());
    bytes = bytes.subspan(count);
  }
}

void File::sync() {
  if (::fsync(descriptor()) != 0) fail("cannot write ", path_, ": ", errno_text());
}

std::string errno_text() { return std::generic_category().message(errno); }

std::string read_file(const fs::path& path, size_t most_bytes) {
  const File file(path, File::Mode::Read);
  const auto check_size = [&](size_t bytes) {
    if (bytes <= most_bytes) return;
    reject(path, " has more than ", format_bytes(most_bytes),
           ", which no such file needs; check that it is the right one");
  };
  check_size(file.size());  // A pipe has no size, so the loop checks again.
  std::string contents;
  std::array<char, 1 << 16> buffer{};
  while (const ssize_t count = ::read(file.descriptor(), buffer.data(), buffer.size())) {
    if (count > 0) {
      check_size(contents.size() + count);
      contents.append(buffer.data(), count);
    } else if (errno != EINTR) {
      fail("cannot read ", path, ": ", errno_text());
    }
  }
  return contents;
}

std::string read_text_file(const fs::path& path) { return decode_text(read_file(path), concat(path)); }

void write_file_atomically(const fs::path& path, std::string_view contents) {
  const fs::path partial = concat(path.string(), ".partial");
  try {
    File file(partial, File::Mode::Replace);
    file.write(contents);
    file.sync();
    fs::rename(partial, path);
  } catch (...) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw;
  }
}

void sync_directory(const fs::path& folder) {
  const Descriptor descriptor(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems cannot sync a folder, and say so with the last two errors.
  if (descriptor && (::fsync(descriptor.get()) == 0 || errno == EINVAL || errno == ENOTSUP)) return;
  fail("cannot sync ", folder, ": ", errno_text());
}

}  // namespace shoal
