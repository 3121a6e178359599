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

// An open file. A read or write transfers all of its bytes or throws, and every error names the path.
class File {
 public:
  enum class Mode { Read, Replace, Append };

  // Throws an InputError if the file cannot be opened.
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

// Returns strerror(errno).
std::string errno_text();

// This is several times the size of the largest tokenizer.json, the largest file that is read at once.
inline constexpr size_t kMaxReadBytes = size_t{256} << 20;

// Reads all bytes of a file or pipe. Throws an InputError if there are more than `most_bytes`.
std::string read_file(const fs::path& path, size_t most_bytes = kMaxReadBytes);

// Reads a text file as UTF-8, dropping a byte-order mark and converting from UTF-16 or UTF-32.
std::string read_text_file(const fs::path& path);

// Writes a temporary file and renames it, so readers see either the old contents or all of the new.
void write_file_atomically(const fs::path& path, std::string_view contents);

// Makes the creation, removal and renaming of the folder's entries durable.
void sync_directory(const fs::path& folder);

}  // namespace shoal
