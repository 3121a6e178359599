#include "shoal/io/data/readers/module/tables.h"

#include <arrow/array/array_base.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/memory_pool.h>
#include <fcntl.h>
#include <parquet/arrow/reader.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "shoal/core/strings.h"
#include "shoal/io/data/readers/module/columns.h"

namespace shoal::data {
namespace {

// The most that a Parquet page or an Arrow record batch may take, since either is decoded whole.
constexpr int64_t kMaxDecodedBytes = int64_t{4} << 30;

// Arrow allocates whatever a file's headers ask for, so each file gets a pool that refuses too much.
struct TableMemory {
  explicit TableMemory(int64_t file_bytes)
      : pool(&counted, std::min(kMaxRowBytes + expansion_limit(file_bytes), kMaxDecodedBytes)) {}

  arrow::ProxyMemoryPool counted{arrow::system_memory_pool()};
  arrow::CappedMemoryPool pool;
};

// Arrow's own threads may free what they read after the source has gone, so this pool is never destroyed.
// Reads cannot expand.
arrow::MemoryPool* pool_for_reads() {
  static auto* const memory = new TableMemory(kMaxDecodedBytes);
  return &memory->pool;
}

// The columns of one record batch that are read.
struct DecodedRows {
  std::shared_ptr<TableMemory> memory;  // It must outlive the columns' buffers.
  std::vector<std::pair<std::string, Column>> columns;
  int64_t first_row = 0;  // In the file.
  int64_t num_rows = 0;
};

class TableBatch final : public RowBatch {
 public:
  TableBatch(fs::path file, std::shared_ptr<const DecodedRows> rows, int64_t begin, int64_t end,
             int64_t bytes)
      : RowBatch(std::move(file)), rows_(std::move(rows)), begin_(begin), end_(end), bytes_(bytes) {}

  int64_t size() const override { return end_ - begin_; }
  int64_t bytes() const override { return bytes_; }
  RowPosition position(int64_t row) const override { return {.row = rows_->first_row + begin_ + row + 1}; }

 private:
  Json parse(int64_t row) const override {
    Json::object_t fields;
    fields.reserve(rows_->columns.size());
    for (const auto& [name, column] : rows_->columns) fields.emplace_back(name, column.value(begin_ + row));
    return fields;
  }

  std::shared_ptr<const DecodedRows> rows_;
  int64_t begin_, end_, bytes_;
};

// Cuts the record batches that a subclass decodes into batches of rows, and holds them to the limits.
class TableSource : public RowSource {
 public:
  TableSource(fs::path file, const File& contents, const ReadOptions& options)
      : file_(std::move(file)),
        file_bytes_(contents.size()),
        memory_(std::make_shared<TableMemory>(file_bytes_)),
        input_(checked(arrow::io::ReadableFile::Open(::fcntl(contents.descriptor(), F_DUPFD_CLOEXEC, 0),
                                                     pool_for_reads()),
                       file_)),
        ignored_fields_(options.ignored_fields) {}

  std::unique_ptr<RowBatch> next() final {
    while (next_row_ == rows_->num_rows) {
      if (!decode()) return nullptr;
    }
    const int64_t begin = next_row_;
    int64_t bytes = 0;
    while (next_row_ < rows_->num_rows && bytes < kBatchBytes) bytes += measure(next_row_++);
    expanded_bytes_ += bytes;
    if (expanded_bytes_ > expansion_limit(file_bytes_)) {
      reject(
          name_of(file_), " expands more than ", kMaxExpansion,
          " times, as a decompression bomb does; if it is real data, save it as JSON Lines, or skip a column "
          "that repeats with --ignore-fields");
    }
    return std::make_unique<TableBatch>(file_, rows_, begin, next_row_, bytes);
  }

 protected:
  // Returns null at the end, and again if it is called again.
  virtual std::shared_ptr<arrow::RecordBatch> next_record_batch() = 0;

  // pandas stores a data frame's unnamed index as a column.
  bool is_read(const std::string& column) const {
    return !column.starts_with("__index_level_") && std::ranges::count(ignored_fields_, column) == 0;
  }

  const fs::path& file() const { return file_; }
  int64_t file_bytes() const { return file_bytes_; }
  arrow::MemoryPool* pool() const { return &memory_->pool; }
  const std::shared_ptr<arrow::io::ReadableFile>& input() const { return input_; }

  // The share of the file that `done` of its `total` parts make.
  int64_t bytes_of(int64_t done, int64_t total) const {
    return static_cast<int64_t>(static_cast<double>(file_bytes_) * static_cast<double>(done) /
                                static_cast<double>(std::max({done, total, int64_t{1}})));
  }

  arrow::ipc::IpcReadOptions ipc_options() const { return {.memory_pool = pool(), .use_threads = false}; }

  // A reader starts from the index at the end. If files were joined, it would apply the last one's index to
  // the first one's rows, and drop the rest. `junction` is the bytes that end a file and start the next.
  void refuse_joined_files(std::string_view junction) const {
    for (int64_t offset = 0; offset < file_bytes_; offset += kBatchBytes) {
      const auto chunk = checked(input_->ReadAt(offset, kBatchBytes + std::ssize(junction)), file_);
      require(::memmem(chunk->data(), chunk->size(), junction.data(), junction.size()) == nullptr,
              name_of(file_),
              " is several files joined together, which this format does not allow; name each of them, or "
              "their folder");
    }
  }

 private:
  bool decode() {
    const int64_t first_row = rows_->first_row + rows_->num_rows;
    rows_ = std::make_shared<DecodedRows>(DecodedRows{.memory = memory_, .first_row = first_row});
    next_row_ = 0;
    const std::shared_ptr<arrow::RecordBatch> batch = next_record_batch();
    // Spark and Dask write a whole file for a partition that has no rows.
    if (batch == nullptr && first_row == 0) {
      notify(file_, {.is_warning = true, .text = " has no rows, and is left out"});
    }
    if (batch == nullptr) return false;
    // The readers trust a file's offsets and indices, and this checks them.
    check(batch->ValidateFull(), file_);
    std::set<std::string_view> names;
    for (int index = 0; index < batch->num_columns(); ++index) {
      const std::string& name = batch->column_name(index);
      if (!is_read(name)) continue;
      require(names.insert(name).second, name_of(file_), " has two columns named ", std::quoted(name),
              "; rename one");
      rows_->columns.emplace_back(name, column_of(batch->column(index), name));
    }
    rows_->num_rows = batch->num_rows();
    return true;
  }

  int64_t measure(int64_t row) const {
    int64_t bytes = kValueBytes;
    for (const auto& [name, column] : rows_->columns) {
      bytes += column.bytes(row);
      if (bytes <= kMaxRowBytes) continue;
      reject(location_of(file_, {.row = rows_->first_row + row + 1}), ": the row is over ",
             format_bytes(kMaxRowBytes), " with its ", std::quoted(name),
             "; split it into several, or skip that column with --ignore-fields");
    }
    return bytes;
  }

  fs::path file_;
  int64_t file_bytes_;
  std::shared_ptr<TableMemory> memory_;
  std::shared_ptr<arrow::io::ReadableFile> input_;
  std::vector<std::string> ignored_fields_;
  std::shared_ptr<DecodedRows> rows_ = std::make_shared<DecodedRows>();
  int64_t next_row_ = 0;  // In `rows_`.
  int64_t expanded_bytes_ = 0;
};

class ParquetSource final : public TableSource {
 public:
  ParquetSource(const fs::path& path, const File& contents, const ReadOptions& options)
      : TableSource(path, contents, options) {
    refuse_joined_files("PAR1PAR1\x15");
    // By default the reader would hold a whole row group, which may be the whole file.
    parquet::ReaderProperties pages(pool());
    pages.enable_buffered_stream();
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties arrays(/*use_threads=*/false);
    arrays.set_pre_buffer(false);
    arrays.set_arrow_extensions_enabled(true);

    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(input(), pages), file());
    reader_ = checked(builder.memory_pool(pool())->properties(arrays)->Build(), file());
    metadata_ = reader_->parquet_reader()->metadata();
    for (int leaf = 0; leaf < metadata_->num_columns(); ++leaf) {
      if (is_read(metadata_->schema()->GetColumnRoot(leaf)->name())) leaves_.push_back(leaf);
    }
  }

  int64_t bytes_read() const override { return bytes_of(rows_read_, metadata_->num_rows()); }

 private:
  std::shared_ptr<arrow::RecordBatch> next_record_batch() override try {
    while (true) {
      if (auto batch = group_ ? checked(group_->Next(), file()) : nullptr) {
        rows_read_ += batch->num_rows();
        return batch;
      }
      group_.reset();
      if (rows_read_ != rows_promised_) refuse_damaged(file(), "a row group lacks some of its rows");
      if (next_group_ == reader_->num_row_groups()) return nullptr;
      open_group(next_group_++);
    }
  } catch (const parquet::ParquetException& error) {
    refuse_damaged(file(), error.what());
  }

  void open_group(int index) {
    // A row group's size counts a dictionary's values only once, so it may understate what its rows take.
    constexpr int64_t kMostRowsAtOnce = 256;
    const auto group = metadata_->RowGroup(index);
    if (group->num_rows() < 0 || group->num_rows() > INT64_MAX - rows_promised_)
      refuse_damaged(file(), "a row group has an impossible size");
    rows_promised_ += group->num_rows();
    const int64_t row_bytes = group->total_byte_size() / std::max<int64_t>(group->num_rows(), 1);
    reader_->set_batch_size(
        std::clamp<int64_t>(kBatchBytes / std::max<int64_t>(row_bytes, 1), 1, kMostRowsAtOnce));
    group_ = checked(reader_->GetRecordBatchReader({index}, leaves_), file());
  }

  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::vector<int> leaves_;  // Parquet stores each field of a nested column as a column of its own.
  std::unique_ptr<arrow::RecordBatchReader> group_;
  int next_group_ = 0;
  int64_t rows_read_ = 0;
  int64_t rows_promised_ = 0;
};

class ArrowFileSource final : public TableSource {
 public:
  ArrowFileSource(const fs::path& path, const File& contents, const ReadOptions& options)
      : TableSource(path, contents, options) {
    refuse_joined_files(std::string_view("ARROW1ARROW1\0\0", 14));
    reader_ = checked(arrow::ipc::RecordBatchFileReader::Open(input(), ipc_options()), file());
  }

  int64_t bytes_read() const override { return bytes_of(next_batch_, reader_->num_record_batches()); }

 private:
  std::shared_ptr<arrow::RecordBatch> next_record_batch() override {
    if (next_batch_ == reader_->num_record_batches()) return nullptr;
    return checked(reader_->ReadRecordBatch(next_batch_++), file());
  }

  std::shared_ptr<arrow::ipc::RecordBatchFileReader> reader_;
  int next_batch_ = 0;
};

class ArrowStreamSource final : public TableSource {
 public:
  ArrowStreamSource(const fs::path& path, const File& contents, const ReadOptions& options)
      : TableSource(path, contents, options) {
    // Arrow takes a stream that was cut between two record batches for a whole one.
    constexpr std::string_view kEndMarker("\xFF\xFF\xFF\xFF\0\0\0\0", 8);
    const int64_t last = std::max<int64_t>(file_bytes() - std::ssize(kEndMarker), 0);
    if (checked(input()->ReadAt(last, file_bytes() - last), file())->ToString() != kEndMarker)
      refuse_damaged(file(), "it lacks the marker that ends an Arrow stream");
    check(input()->Seek(0), file());
  }

  int64_t bytes_read() const override { return checked(input()->Tell(), file()); }

 private:
  // Another stream may follow the end of one, as `cat` makes it.
  std::shared_ptr<arrow::RecordBatch> next_record_batch() override {
    while (bytes_read() < file_bytes()) {
      if (!reader_)
        reader_ = checked(arrow::ipc::RecordBatchStreamReader::Open(input(), ipc_options()), file());
      if (auto batch = checked(reader_->Next(), file())) return batch;
      reader_.reset();
    }
    return nullptr;
  }

  std::shared_ptr<arrow::RecordBatchReader> reader_;
};

}  // namespace

void refuse_damaged(const fs::path& file, std::string_view cause) {
  // Arrow's messages may quote any bytes of the file.
  std::string shown(cause.substr(0, std::min<size_t>(cause.find('\n'), 240)));
  std::ranges::replace_if(shown, [](unsigned char byte) { return byte < ' ' || byte > '~'; }, '?');
  reject(name_of(file), " is damaged or was cut short (", shown, "); copy or download it again");
}

void check(const arrow::Status& status, const fs::path& file) {
  if (status.ok()) return;
  // Parquet's reader turns some statuses into exceptions and back, which keeps only their text.
  const auto says = [&](std::string_view words) { return status.message().find(words) != std::string::npos; };
  require(!says("too deeply nested") && !says("recursion depth"), name_of(file),
          " nests its fields more deeply than Arrow reads; write the deepest as a string of JSON");
  if (status.IsOutOfMemory() || says("Out of memory")) {
    reject(name_of(file), " has a page or record batch that expands to more than ", kMaxExpansion,
           " times the file's size, or to more than ", format_bytes(kMaxDecodedBytes),
           "; if it is not damaged, save it in smaller ones, or as JSON Lines");
  }
  refuse_damaged(file, status.message());
}

std::unique_ptr<RowSource> open_table(const fs::path& file, const File& contents, TableFormat format,
                                      const ReadOptions& options) try {
  if (format == TableFormat::Parquet) return std::make_unique<ParquetSource>(file, contents, options);
  if (format == TableFormat::ArrowFile) return std::make_unique<ArrowFileSource>(file, contents, options);
  return std::make_unique<ArrowStreamSource>(file, contents, options);
} catch (const parquet::ParquetException& error) {
  refuse_damaged(file, error.what());
}

}  // namespace shoal::data
