#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "shoal/core/checksum.h"
#include "shoal/core/file.h"
#include "shoal/io/data/long_rows.h"
#include "shoal/io/data/objective.h"
#include "shoal/io/data/rows.h"
#include "shoal/io/data/sample.h"

// The file that holds a data set's rows as tokens, whole and in order. Its parts are:
//
//   records   for each row, a RowFacts, its ids and any attachment; the sign bit of an id masks its label
//   index     a RowEntry for each row
//   starts    for each data file, the number of rows before it
//   notices   what the readers logged, as a list in JSON
//   footer    a TokenFooter
//
// Only the build of Shoal that wrote a file ever reads it, so the layout has no version and may change.
namespace shoal::data {

// What is known of a row besides its tokens and their counts.
struct RowFacts {
  enum Flag : uint16_t {
    IsText = 1,      // It did not come as token ids.
    IsDocument = 2,  // It has no prompt, so it can be split anywhere.
    NeverEnds = 4,
    LacksEarlierReasoning = 8,
    HasLabels = 16,  // Some label is neither its id nor masked, so all labels follow the ids.
    IsDesirable = 32,
    HasEqualReplies = 64,
    IsHalfOfPair = 128,
  };

  bool has(Flag flag) const { return (flags & flag) != 0; }

  uint64_t hash;       // Its hash_of(), and for another objective than SFT that of its label or attachment.
  uint32_t line, row;  // Its RowPosition.
  int32_t end_token;   // kIgnoredLabel if it has none.
  uint16_t format;     // As in Example.
  uint16_t flags;
};

struct RowEntry {
  int64_t offset;  // Of its record.
  uint32_t tokens;
  uint32_t supervised_tokens;
};

struct TokenFooter {
  uint64_t key;  // See CacheKey. It is 0 for rows that cannot be cached.
  uint64_t files_checksum;
  int64_t rows;
  int64_t files;
  int64_t notice_bytes;
  uint64_t checksum;  // Of all bytes before it.
};

using ReaderNotices = std::map<int64_t, ReaderNotice>;  // By the number of the data file.

// Consecutive rows, which one thread prepares for a TokenWriter.
struct TokenBlock {
  // Sets the hash and HasLabels of `facts` itself.
  void add(const Sample& sample, RowFacts facts);

  // Adds a row of DPO, KTO or GRPO, whose sample is a masked prompt followed by its completions.
  void add(const Sample& sample, RowFacts facts, int64_t first_completion_tokens, std::string_view fields);

  std::vector<uint32_t> records;
  std::vector<RowEntry> index;  // Offsets count from the start of `records`.
};

// A file with no name, which the system removes when it is closed, however the process ends. Only its owner
// can read it.
class UnnamedFile {
 public:
  // Throws an Error if the folder takes no new file.
  explicit UnnamedFile(fs::path folder);

  void write(std::span<const std::byte> bytes);

  const fs::path& folder() const { return folder_; }

  // Opens the file for as long as this object lives.
  fs::path path() const;

 private:
  fs::path folder_;
  Descriptor descriptor_;
};

// Writes a token file front to back, in bounded memory.
class TokenWriter {
 public:
  // `file` must outlive the writer.
  explicit TokenWriter(UnnamedFile& file) : file_(file), index_(file.folder()) {}

  // Appends rows of the data file with that number. The numbers never fall.
  void add(int64_t data_file, TokenBlock block);

  // Without a `files_checksum`, as for a pipe, the checksum of the tokens takes its place.
  void finish(uint64_t key, std::optional<uint64_t> files_checksum, const ReaderNotices& notices = {});

 private:
  void write(std::span<const std::byte> bytes);

  UnnamedFile& file_;
  UnnamedFile index_;  // It waits here until the records are complete.
  Checksum checksum_;
  int64_t bytes_ = 0;
  int64_t rows_ = 0;
  std::vector<int64_t> starts_;
};

// A token file, mapped into memory. Reads are thread-safe.
class TokenFile {
 public:
  // Trusts the contents. It holds a shared lock on the file, which keeps it from being evicted.
  explicit TokenFile(File file);

  // Reads the whole file, and says whether it is complete and matches its checksum.
  static bool is_intact(const File& file);

  const File& file() const { return file_; }
  const TokenFooter& footer() const { return footer_; }
  int64_t rows() const { return footer_.rows; }

  // Only the index of the rows that are asked for stays in memory.
  RowEntry entry(int64_t row) const { return read<RowEntry>(index_offset_ + row * sizeof(RowEntry)); }

  // The caller should release() the rows in time.
  RowFacts facts(int64_t row) const { return read<RowFacts>(entry(row).offset); }

  Sample sample(int64_t row, Window window) const;

  // These are only for a row of DPO, KTO or GRPO. The lengths are those before any truncation.
  PartLengths lengths(int64_t row) const;
  std::string_view fields(int64_t row) const;

  // The number of the data file that the row came from.
  int64_t data_file_of(int64_t row) const;

  ReaderNotices notices() const;

  // Takes the pages of rows [begin, end) out of this process's resident memory. They stay in the page cache.
  void release(int64_t begin, int64_t end) const;

 private:
  template <typename Value>
  Value read(int64_t offset) const {
    Value value;
    std::memcpy(&value, mapping_.get() + offset, sizeof(value));
    return value;
  }

  int64_t attachment_offset(int64_t row) const;
  int64_t notices_offset() const;

  // Counts a read of a record, and releases the records if enough of them may be resident.
  void note_read(int64_t bytes) const;

  void release_bytes(int64_t begin, int64_t end) const;

  File file_;
  std::shared_ptr<std::byte> mapping_;
  TokenFooter footer_{};
  int64_t index_offset_ = 0;
  std::vector<int64_t> starts_;
  mutable std::atomic<int64_t> touched_bytes_ = 0;  // Since the records were last released.
};

inline constexpr int64_t kCopiedBytes = 1 << 20;

// Calls `use` with each kCopiedBytes of the file in turn, and then with the rest.
void read_in_pieces(const File& file, const std::function<void(std::span<std::byte>)>& use);

}  // namespace shoal::data
