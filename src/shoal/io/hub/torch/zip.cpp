#include "shoal/io/hub/torch/zip.h"

#include <algorithm>
#include <array>
#include <vector>

#include "shoal/io/hub/torch/bytes.h"

namespace shoal::hub {
namespace {

constexpr std::string_view kMemberMark = "PK\3\4", kEntryMark = "PK\1\2", kEndMark = "PK\5\6",
                           kEnd64Mark = "PK\6\6", kLocatorMark = "PK\6\7";
constexpr uint64_t kMemberHeaderBytes = 30, kEndBytes = 22, kEnd64Bytes = 56, kLocatorBytes = 20;
constexpr uint64_t kInZip64 = 0xffffffff;  // In a 32-bit field whose value is kept elsewhere.
constexpr uint64_t kMaxDirectoryBytes = 1 << 26;

// Table n holds each byte's effect on the CRC when n more bytes follow it, so eight are taken at once.
constexpr auto kCrcTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xedb88320);
      table[byte] = crc;
    }
  }
  return tables;
}();

uint32_t extend_crc(uint32_t crc, std::span<const uint8_t> bytes) {
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    uint32_t next = 0;
    for (size_t i = 0; i < 8; ++i) next ^= kCrcTables[7 - i][(bytes[i] ^ (uint64_t{crc} >> (8 * i))) & 0xff];
    crc = next;
  }
  for (const uint8_t byte : bytes) crc = (crc >> 8) ^ kCrcTables[0][(byte ^ crc) & 0xff];
  return crc;
}

std::string damaged(const fs::path& archive) {
  return concat(archive, " is cut short or damaged; download or copy it again");
}

void require_inside(const File& file, uint64_t offset, uint64_t count) {
  const auto size = static_cast<uint64_t>(file.size());
  if (offset > size || count > size - offset) reject(damaged(file.path()));
}

std::string read_part(const File& file, uint64_t offset, uint64_t count) {
  require_inside(file, offset, count);
  std::string bytes(count, '\0');
  file.read_at(static_cast<int64_t>(offset), std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

// Checks a record's signature, and returns the bytes that follow it.
std::string read_marked(const File& file, uint64_t offset, uint64_t count, std::string_view mark) {
  const std::string bytes = read_part(file, offset, count);
  if (!bytes.starts_with(mark)) reject(damaged(file.path()));
  return bytes.substr(mark.size());
}

uint64_t number_at(std::string_view record, size_t offset, uint64_t width) {
  return ByteReader(record.substr(offset), "a zip record is too short").number(width);
}

// torch writes no comment after the end record, so that is always last.
std::string read_directory(const File& file) {
  const uint64_t end_offset = file.size() - kEndBytes;
  const std::string end = read_marked(file, end_offset, kEndBytes, kEndMark);
  uint64_t bytes = number_at(end, 8, 4), offset = number_at(end, 12, 4);
  const std::string locator = read_part(file, end_offset - kLocatorBytes, kLocatorBytes);
  if (locator.starts_with(kLocatorMark)) {
    const std::string end64 = read_marked(file, number_at(locator, 8, 8), kEnd64Bytes, kEnd64Mark);
    bytes = number_at(end64, 36, 8);
    offset = number_at(end64, 44, 8);
  }
  require(bytes <= kMaxDirectoryBytes, damaged(file.path()));
  return read_part(file, offset, bytes);
}

std::string_view zip64_fields(ByteReader extras) {
  while (!extras.empty()) {
    const uint64_t kind = extras.number(2);
    const std::string_view fields = extras.take(extras.number(2));
    if (kind == 1) return fields;
  }
  return {};
}

void add_entry(const File& file, ByteReader& directory, ZipMembers& members) {
  const std::string complaint = damaged(file.path());
  const std::string_view entry = directory.take(46);
  require(entry.starts_with(kEntryMark), complaint);
  require(number_at(entry, 10, 2) == 0, file.path(),
          " has been compressed since torch.save wrote it; use the original");
  const std::string_view name = directory.take(number_at(entry, 28, 2));
  ByteReader wide(zip64_fields({directory.take(number_at(entry, 30, 2)), complaint}), complaint);
  directory.take(number_at(entry, 32, 2));
  const auto field = [&](size_t offset) {
    const uint64_t narrow = number_at(entry, offset, 4);
    return narrow == kInZip64 ? wide.number(8) : narrow;
  };
  const uint64_t bytes = field(24);
  require(field(20) == bytes, complaint);
  const uint64_t header_offset = field(42);

  // The member's own header has the padding that aligns its data.
  const std::string header = read_marked(file, header_offset, kMemberHeaderBytes, kMemberMark);
  const uint64_t offset =
      header_offset + kMemberHeaderBytes + number_at(header, 22, 2) + number_at(header, 24, 2);
  require_inside(file, offset, bytes);
  members[std::string(name.substr(name.find('/') + 1))] = std::make_shared<ZipMember>(
      ZipMember{file.path(), static_cast<int64_t>(offset), static_cast<int64_t>(bytes),
                static_cast<uint32_t>(number_at(entry, 16, 4))});
}

}  // namespace

void ZipMember::verify() const {
  if (crc == 0) return;
  const File file(archive, File::Mode::Read);
  std::vector<uint8_t> buffer(std::min<int64_t>(bytes, 1 << 18));
  uint32_t found = ~uint32_t{0};
  for (int64_t done = 0; done < bytes; done += std::ssize(buffer)) {
    const auto part = std::span(buffer).first(std::min(std::ssize(buffer), bytes - done));
    file.read_at(offset + done, std::as_writable_bytes(part));
    found = extend_crc(found, part);
  }
  require(~found == crc, archive, " does not match its checksum; download or copy it again");
}

std::string ZipMember::read() const {
  verify();
  return read_part(File(archive, File::Mode::Read), offset, bytes);
}

bool is_zip(const File& file) { return read_part(file, 0, kMemberMark.size()) == kMemberMark; }

ZipMembers list_zip(const fs::path& archive) {
  const File file(archive, File::Mode::Read);
  require(is_zip(file), archive,
          " is not a zip archive, as torch.save has written since torch 1.6; load it and save it again");
  const std::string entries = read_directory(file);
  ZipMembers members;
  for (ByteReader directory(entries, damaged(archive)); !directory.empty();) {
    add_entry(file, directory, members);
  }
  return members;
}

}  // namespace shoal::hub
