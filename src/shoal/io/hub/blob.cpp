#include "shoal/io/hub/blob.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <random>
#include <utility>
#include <vector>

#include "shoal/core/strings.h"

namespace shoal::hub {
namespace {

constexpr int kMaxDownloads = 3;
constexpr const char* kTemporaryMark = ".shoal-";
constexpr const char* kPartialSuffix = ".incomplete";

// A partial file that has not been written for this long belongs to a dead process.
constexpr auto kAbandonedAfter = std::chrono::minutes(15);

std::string digest_of(const fs::path& path, const EVP_MD* algorithm, std::string_view prefix = {}) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  ensure(context && EVP_DigestInit_ex(context.get(), algorithm, nullptr) == 1, "cannot start OpenSSL's hash");
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  const File file(path, File::Mode::Read);
  std::vector<std::byte> buffer(1 << 20);
  for (int64_t done = 0, size = file.size(); done < size; done += std::ssize(buffer)) {
    buffer.resize(std::min<int64_t>(std::ssize(buffer), size - done));
    file.read_at(done, buffer);
    EVP_DigestUpdate(context.get(), buffer.data(), buffer.size());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned int length = 0;
  EVP_DigestFinal_ex(context.get(), digest.data(), &length);
  std::ostringstream digits;
  for (const unsigned char byte : std::span(digest).first(length))
    digits << std::hex << byte / 16 << byte % 16;
  return digits.str();
}

// The hub's ETag is the SHA-256 of an LFS file, or Git's blob SHA-1 of a small one. A mirror may give the
// plain SHA-1, or an ETag that is not a hash, in which case only the size is checked.
bool matches_etag(const fs::path& path, const RemoteFile& file) {
  if (file.etag.find_first_not_of("0123456789abcdef") != std::string::npos) return true;
  if (file.etag.size() == 64) return digest_of(path, EVP_sha256()) == file.etag;
  if (file.etag.size() != 40) return true;
  return digest_of(path, EVP_sha1(), concat("blob ", file.size, '\0')) == file.etag ||
         digest_of(path, EVP_sha1()) == file.etag;
}

// The partial files of other downloads of this blob, which may still be running. Older versions of
// huggingface_hub leave one named ETAG.incomplete.
std::vector<fs::path> parts_of(const fs::path& blob) {
  const std::string name = blob.filename();
  std::vector<fs::path> parts;
  for (const fs::directory_entry& entry : fs::directory_iterator(blob.parent_path())) {
    const std::string other = entry.path().filename();
    if (other == name + kPartialSuffix || other.starts_with(name + kTemporaryMark))
      parts.push_back(entry.path());
  }
  return parts;
}

// Zero for a file that has just been removed.
uintmax_t size_of_part(const fs::path& part) {
  std::error_code error;
  const uintmax_t size = fs::file_size(part, error);
  return error ? 0 : size;
}

void remove_parts(const std::vector<fs::path>& parts) {
  std::error_code ignored;
  for (const fs::path& part : parts) fs::remove(part, ignored);
}

void require_room(const RemoteFile& file, const fs::path& blob) {
  const auto fits = [&] {
    const fs::space_info disk = fs::space(blob.parent_path());
    // Some network file systems report no capacity at all.
    return disk.capacity == 0 || std::cmp_less_equal(file.size, disk.available);
  };
  if (fits()) return;
  remove_parts(parts_of(blob));
  require(fits(), file.name, " needs ", format_bytes(file.size), ", but ", blob.parent_path(), " has ",
          format_bytes(static_cast<int64_t>(fs::space(blob.parent_path()).available)), " free", kCacheRemedy);
}

// The partial file is copied instead of renamed, because a live process may still be writing to it.
void start_from_longest_part(const fs::path& blob, const fs::path& partial) {
  std::vector<fs::path> parts = parts_of(blob);
  if (parts.empty()) return;
  std::error_code error;
  if (!fs::copy_file(std::ranges::max(parts, {}, size_of_part), partial, error)) fs::remove(partial, error);
  std::erase_if(parts, [&](const fs::path& part) {
    const fs::file_time_type written = fs::last_write_time(part, error);
    return error || fs::file_time_type::clock::now() - written < kAbandonedAfter;
  });
  remove_parts(parts);
}

void download_checked(Remote& remote, const RemoteFile& file, const fs::path& blob, const fs::path& partial) {
  start_from_longest_part(blob, partial);
  for (int downloads = 0; downloads < kMaxDownloads; ++downloads) {
    remote.download(file, partial);
    if (matches_etag(partial, file)) return fs::rename(partial, blob);
    fs::remove(partial);
  }
  remove_parts(parts_of(blob));
  throw Unreachable(concat(file.name, " arrived ", kMaxDownloads, " times with another hash than the hub's"));
}

}  // namespace

fs::path temporary_name(const fs::path& file) {
  std::random_device random;
  return concat(file.string(), kTemporaryMark, std::hex, random(), random(), kPartialSuffix);
}

void download_blob(Remote& remote, const RemoteFile& file, const fs::path& blob,
                   const std::function<bool()>& is_cached) {
  require_room(file, blob);
  const fs::path partial = temporary_name(blob);
  try {
    download_checked(remote, file, blob, partial);
  } catch (const std::exception&) {
    if (!is_cached()) {
      // Keep exactly one partial file for the next run to resume, however many runs fail.
      std::error_code ignored;
      if (size_of_part(partial) > 0) fs::rename(partial, blob.string() + kPartialSuffix, ignored);
      fs::remove(partial, ignored);
      throw;
    }
  }
  remove_parts(parts_of(blob));
}

}  // namespace shoal::hub
