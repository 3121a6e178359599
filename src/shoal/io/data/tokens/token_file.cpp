#include "shoal/io/data/tokens/token_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

#include "shoal/core/error.h"
#include "shoal/core/random.h"

namespace shoal::data {
namespace {

constexpr uint32_t kMaskedBit = 1U << 31;

// Reading one byte of a mapping makes the kernel map the cached pages around it too.
constexpr int64_t kFaultAroundBytes = 64 << 10;
constexpr int64_t kMostTouchedBytes = 8 << 20;

// It follows the ids of a row of DPO, KTO or GRPO, and the row's fields follow it.
struct Attachment {
  uint32_t first_completion_tokens;
  uint32_t field_bytes;
};

template <typename Value>
std::span<const std::byte> bytes_of_value(const Value& value) {
  return std::as_bytes(std::span(&value, 1));
}

TokenFooter read_footer(const File& file) {
  TokenFooter footer{};
  file.read_at(file.size() - static_cast<int64_t>(sizeof(footer)),
               std::as_writable_bytes(std::span(&footer, 1)));
  return footer;
}

[[noreturn]] void fail_to_store(const fs::path& folder) {
  fail("cannot write the data's tokens in ", folder, ": ", errno_text(),
       "; they take 4 bytes each. Free some space, or set SHOAL_CACHE and TMPDIR to a folder that has it");
}

}  // namespace

void TokenBlock::add(const Sample& sample, RowFacts facts) {
  const auto& [ids, labels] = sample;
  const size_t start = records.size();
  const size_t first_id = start + sizeof(facts) / sizeof(uint32_t);
  records.resize(first_id + ids.size());
  bool has_labels = false;
  for (size_t at = 0; at < ids.size(); ++at) {
    records[first_id + at] = ids[at] | (labels[at] == kIgnoredLabel ? kMaskedBit : 0);
    has_labels |= labels[at] != kIgnoredLabel && labels[at] != ids[at];
  }
  if (has_labels) {
    facts.flags |= RowFacts::HasLabels;
    records.insert(records.end(), labels.begin(), labels.end());
  }
  facts.hash = hash_of(sample);
  std::memcpy(&records[start], &facts, sizeof(facts));
  index.push_back({static_cast<int64_t>(start * sizeof(uint32_t)), static_cast<uint32_t>(ids.size()),
                   static_cast<uint32_t>(supervised_tokens(sample))});
}

void TokenBlock::add(const Sample& sample, RowFacts facts, int64_t first_completion_tokens,
                     std::string_view fields) {
  const size_t start = records.size();
  add(sample, facts);
  // Checkpoints depend on this hash, so it must never change.
  const RandomKey key = RandomKey(hash_of(sample)).with(first_completion_tokens).with(fields);
  facts.hash = key.bits(facts.has(RowFacts::IsDesirable) ? 1 : 0);
  std::memcpy(&records[start], &facts, sizeof(facts));

  const Attachment attachment{static_cast<uint32_t>(first_completion_tokens),
                              static_cast<uint32_t>(fields.size())};
  const size_t end = records.size();
  records.resize(end + (sizeof(attachment) + fields.size() + sizeof(uint32_t) - 1) / sizeof(uint32_t));
  auto* bytes = reinterpret_cast<char*>(&records[end]);
  std::memcpy(bytes, &attachment, sizeof(attachment));
  std::ranges::copy(fields, bytes + sizeof(attachment));
}

UnnamedFile::UnnamedFile(fs::path folder)
    : folder_(std::move(folder)), descriptor_(::open(folder_.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600)) {
  if (descriptor_) return;
  // Some file systems, such as NFS, can create only files with names.
  std::string name = folder_ / "shoal-XXXXXX";
  const int number = ::mkostemp(name.data(), O_CLOEXEC);
  if (number < 0) fail("cannot write in ", folder_, ": ", errno_text());
  descriptor_ = Descriptor(number);
  ::unlink(name.c_str());
}

void UnnamedFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_.get(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_store(folder_);
    bytes = bytes.subspan(count);
  }
}

fs::path UnnamedFile::path() const { return concat("/proc/self/fd/", descriptor_.get()); }

void TokenWriter::add(int64_t data_file, TokenBlock block) {
  starts_.resize(data_file + 1, rows_);
  for (RowEntry& entry : block.index) entry.offset += bytes_;
  write(std::as_bytes(std::span(block.records)));
  index_.write(std::as_bytes(std::span(block.index)));
  rows_ += std::ssize(block.index);
}

void TokenWriter::finish(uint64_t key, std::optional<uint64_t> files_checksum, const ReaderNotices& notices) {
  read_in_pieces(File(index_.path(), File::Mode::Read), [&](std::span<std::byte> piece) { write(piece); });
  write(std::as_bytes(std::span(starts_)));
  // Checkpoints hold the checksum of a pipe's tokens, which therefore ends here.
  const uint64_t checksum = files_checksum.value_or(checksum_.value());
  Json list = Json::array();
  for (const auto& [file, notice] : notices) list.push_back({file, notice.is_warning, notice.text});
  const std::string text = list.dump();
  write(std::as_bytes(std::span(text)));
  const TokenFooter footer{key, checksum, rows_, std::ssize(starts_), std::ssize(text)};
  write(bytes_of_value(footer).first(offsetof(TokenFooter, checksum)));
  file_.write(bytes_of_value(checksum_.value()));
}

void TokenWriter::write(std::span<const std::byte> bytes) {
  file_.write(bytes);
  checksum_.add(bytes);
  bytes_ += std::ssize(bytes);
}

bool TokenFile::is_intact(const File& file) {
  const int64_t bytes = file.size();
  return std::cmp_greater_equal(bytes, sizeof(TokenFooter)) &&
         read_footer(file).checksum == checksum_of(file, bytes - static_cast<int64_t>(sizeof(uint64_t)));
}

TokenFile::TokenFile(File file)
    : file_(std::move(file)), footer_(read_footer(file_)), starts_(footer_.files) {
  ::flock(file_.descriptor(), LOCK_SH);
  const int64_t bytes = file_.size();
  void* address = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file_.descriptor(), 0);
  if (address == MAP_FAILED) fail("cannot map the data's tokens into memory: ", errno_text());
  mapping_.reset(static_cast<std::byte*>(address), [bytes](std::byte* start) { ::munmap(start, bytes); });

  const auto starts = std::as_writable_bytes(std::span(starts_));
  const int64_t starts_offset = notices_offset() - std::ssize(starts);
  file_.read_at(starts_offset, starts);
  index_offset_ = starts_offset - static_cast<int64_t>(rows() * sizeof(RowEntry));
}

Sample TokenFile::sample(int64_t row, Window window) const {
  const auto [begin, end] = window;
  const RowEntry where = entry(row);
  const bool has_labels = facts(row).has(RowFacts::HasLabels);
  const auto* words = reinterpret_cast<const uint32_t*>(mapping_.get() + where.offset + sizeof(RowFacts));
  Sample sample{std::vector<int32_t>(end - begin), std::vector<int32_t>(end - begin)};
  for (int64_t at = begin; at < end; ++at) {
    const auto id = static_cast<int32_t>(words[at] & ~kMaskedBit);
    sample.ids[at - begin] = id;
    sample.labels[at - begin] = (words[at] & kMaskedBit) != 0 ? kIgnoredLabel : id;
  }
  if (has_labels) std::copy_n(words + where.tokens + begin, end - begin, sample.labels.begin());
  note_read((end - begin) * static_cast<int64_t>(sizeof(uint32_t)));
  return sample;
}

PartLengths TokenFile::lengths(int64_t row) const {
  const RowEntry where = entry(row);
  const int64_t first = read<Attachment>(attachment_offset(row)).first_completion_tokens;
  note_read(sizeof(Attachment));
  return {where.tokens - where.supervised_tokens, {first, where.supervised_tokens - first}};
}

std::string_view TokenFile::fields(int64_t row) const {
  const int64_t offset = attachment_offset(row);
  const uint32_t bytes = read<Attachment>(offset).field_bytes;
  note_read(bytes);
  return {reinterpret_cast<const char*>(mapping_.get() + offset + sizeof(Attachment)), bytes};
}

int64_t TokenFile::attachment_offset(int64_t row) const {
  const RowEntry where = entry(row);
  return where.offset + static_cast<int64_t>(sizeof(RowFacts) + where.tokens * sizeof(uint32_t));
}

int64_t TokenFile::notices_offset() const {
  return file_.size() - static_cast<int64_t>(sizeof(footer_)) - footer_.notice_bytes;
}

ReaderNotices TokenFile::notices() const {
  std::string text(footer_.notice_bytes, '\0');
  file_.read_at(notices_offset(), std::as_writable_bytes(std::span(text)));
  ReaderNotices notices;
  for (const Json& entry : Json::parse(text)) {
    notices[entry[0].get<int64_t>()] = {entry[1].get<bool>(), entry[2].get<std::string>()};
  }
  return notices;
}

// Otherwise an epoch would make the whole file resident.
void TokenFile::note_read(int64_t bytes) const {
  touched_bytes_ += kFaultAroundBytes + bytes;
  if (touched_bytes_ > kMostTouchedBytes) {
    touched_bytes_ = 0;
    release_bytes(0, index_offset_);
  }
}

int64_t TokenFile::data_file_of(int64_t row) const {
  return std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
}

void TokenFile::release(int64_t begin, int64_t end) const {
  release_bytes(entry(begin).offset, end < rows() ? entry(end).offset : index_offset_);
  release_bytes(index_offset_ + static_cast<int64_t>(begin * sizeof(RowEntry)),
                index_offset_ + static_cast<int64_t>(end * sizeof(RowEntry)));
}

void TokenFile::release_bytes(int64_t begin, int64_t end) const {
  // A fault may have mapped as much as a huge page around the first byte.
  constexpr int64_t kHugePage = 2 << 20;
  begin = std::max<int64_t>(0, begin / kHugePage - 1) * kHugePage;
  ::madvise(mapping_.get() + begin, end - begin, MADV_DONTNEED);
}

void read_in_pieces(const File& file, const std::function<void(std::span<std::byte>)>& use) {
  const int64_t bytes = file.size();
  std::vector<std::byte> buffer(std::min(bytes, kCopiedBytes));
  for (int64_t offset = 0; offset < bytes; offset += kCopiedBytes) {
    const auto piece = std::span(buffer).first(std::min(kCopiedBytes, bytes - offset));
    file.read_at(offset, piece);
    use(piece);
  }
}

}  // namespace shoal::data
