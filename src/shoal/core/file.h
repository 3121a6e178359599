#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace shoal {

namespace fs = std::filesystem;

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

// An open file. Transfers are whole or throw, and every error names the path.
class File {
 public:
  enum class Mode { Read, Replace, Append };

  // A file that cannot be opened is an InputError.
  File(fs::path path, Mode mode);

  const fs::path& path() const { return path_; }
  int descriptor() const { return descriptor_.get(); }
  int64_t size() const;

  void read_at(int64_t offset, std::span<std::byte> into) const;
  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void sync();

 private:
  fs::path path_;
  Descriptor descriptor_;
};

// The text of the last failed system call.
std::string errno_text();

// Several times the largest tokenizer.json, which is the largest file that is read whole.
inline constexpr size_t kMaxReadBytes = size_t{256} << 20;

// A file's bytes as they are. Pipes work too. A longer one is an InputError.
std::string read_file(const fs::path& path, size_t most_bytes = kMaxReadBytes);

// A text file as UTF-8: a byte-order mark is dropped and UTF-16 is converted.
std::string read_text_file(const fs::path& path);

// Readers see the old contents or the new, never a part.
void write_file_atomically(const fs::path& path, std::string_view contents);

// Makes the creation, removal and renaming of the folder's entries durable.
void sync_directory(const fs::path& folder);

}  // namespace shoal
