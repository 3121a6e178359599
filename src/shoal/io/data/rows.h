#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shoal/core/error.h"
#include "shoal/core/file.h"
#include "shoal/core/json.h"
#include "shoal/core/log.h"

// Reads the rows of a data file in order, whatever its format.
namespace shoal::data {

// A row is held whole while it is parsed and tokenized, so a larger one is refused.
inline constexpr int64_t kMaxRowBytes = int64_t{256} << 20;

// A batch has about this many bytes, unless one row is larger or the file ends.
inline constexpr int64_t kBatchBytes = int64_t{1} << 20;

// What messages call the file: its path in quotes, or `standard input`.
inline std::string name_of(const fs::path& file) { return file == "-" ? "standard input" : concat(file); }

// Where a row is in its file. Both count from 1, and are 0 if they would say nothing.
struct RowPosition {
  int64_t line = 0;
  int64_t row = 0;
};

// As in `"data.jsonl" line 7`, `"data.json" line 1, row 7` or `"data.parquet" row 7`.
inline std::string location_of(const fs::path& file, RowPosition position) {
  return concat(name_of(file), position.line > 0 ? concat(" line ", position.line) : "",
                position.row > 0 ? concat(position.line > 0 ? ", row " : " row ", position.row) : "");
}

// Consecutive rows of one file. A batch may outlive its source, and any number of threads may use it at once.
class RowBatch {
 public:
  explicit RowBatch(fs::path file) : file_(std::move(file)) {}
  virtual ~RowBatch() = default;

  virtual int64_t size() const = 0;

  // Roughly the memory that the batch holds.
  virtual int64_t bytes() const = 0;

  // `row` counts from the start of the batch.
  virtual RowPosition position(int64_t row) const = 0;
  std::string location(int64_t row) const { return location_of(file_, position(row)); }

  // Returns use(the parsed row). Any InputError gets the row's location as a prefix.
  template <typename Use>
  auto with_row(int64_t row, const Use& use) const {
    try {
      return use(parse(row));
    } catch (const InputError& error) {
      reject(location(row), ": ", error.what());
    }
  }

 private:
  virtual Json parse(int64_t row) const = 0;

  fs::path file_;
};

// Says what a reader has left out of a file. The file's name is not in the text, since the token cache
// repeats the notice for a copy that has another.
struct ReaderNotice {
  void log(const fs::path& file) const { log_info(is_warning ? "warning: " : "", name_of(file), text); }

  bool is_warning = false;
  std::string text;
};

// One pass over a file, in bounded memory. Only one thread may use it at a time.
class RowSource {
 public:
  virtual ~RowSource() = default;

  // Returns a batch of at least one row, or null at the end. A damaged file throws an InputError.
  virtual std::unique_ptr<RowBatch> next() = 0;

  // About how much of the file, as it is stored, lies behind the batches so far.
  virtual int64_t bytes_read() const = 0;

  // What the source has logged, if anything.
  const std::optional<ReaderNotice>& notice() const { return notice_; }

 protected:
  void notify(const fs::path& file, ReaderNotice notice) { notice_.emplace(std::move(notice)).log(file); }

 private:
  std::optional<ReaderNotice> notice_;
};

// What a table's reader must know to find its header and to skip columns. RowFormats still applies both.
struct ReadOptions {
  std::map<std::string, std::string> columns;  // Our field and the file's column, as in --columns.
  std::vector<std::string> ignored_fields;

  // Names the further columns of a CSV file whose cells are numbers, booleans or lists, and not text.
  std::function<bool(std::string_view)> is_setting;
};

// Opens a file, a pipe, or standard input for "-". Its first bytes and its name decide the format.
std::unique_ptr<RowSource> open_rows(const fs::path& path, const ReadOptions& options = {});

enum class FileFormat : uint8_t { Unknown, Json, Csv, PlainText, Markdown, Parquet, ArrowFile, ArrowStream };

// The format that a name suggests, such as CSV for "a.csv.gz".
FileFormat format_by_name(const fs::path& path);

inline bool has_data_extension(const fs::path& path) { return format_by_name(path) != FileFormat::Unknown; }

// Calls use(row) for each row of a file in turn.
template <typename Use>
void for_each_row(const fs::path& path, const ReadOptions& options, const Use& use) {
  const std::unique_ptr<RowSource> source = open_rows(path, options);
  while (const std::unique_ptr<RowBatch> batch = source->next()) {
    for (int64_t row = 0; row < batch->size(); ++row) batch->with_row(row, use);
  }
}

}  // namespace shoal::data
