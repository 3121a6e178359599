#include "shoal/io/data/row_file.h"

#include <algorithm>
#include <utility>

#include "shoal/io/data/foreign_files.h"

namespace shoal::data {
namespace {

constexpr int64_t kPieceBytes = 1 << 20;
constexpr int64_t kSniffedBytes = 256;

}  // namespace

RowFile::RowFile(fs::path path) : path_(std::move(path)) {
  std::error_code ignored;
  if (fs::is_fifo(path_, ignored)) {
    piped_ = read_file(path_, SIZE_MAX);
  } else {
    file_.emplace(path_, File::Mode::Read);
  }
  const int64_t bytes = file_ ? file_->size() : std::ssize(piped_);

  const std::string start = read(0, std::min(bytes, kSniffedBytes));
  refuse_foreign_file(path_, start);
  encoding_ = encoding_of(start);

  RowSplitter splitter(path_, encoding_);
  for (int64_t offset = 0; offset < bytes; offset += kPieceBytes) {
    splitter.feed(read(offset, std::min(kPieceBytes, bytes - offset)));
  }
  rows_ = splitter.finish();
  require(!rows_.empty(), path_, " has no rows");
}

std::string RowFile::location(int64_t row) const {
  const uint32_t line = rows_[row].line;
  // An array is often written on one line, which alone would say nothing.
  const bool shares_line =
      (row > 0 && rows_[row - 1].line == line) || (row + 1 < size() && rows_[row + 1].line == line);
  return concat(path_, " line ", line, shares_line ? concat(", row ", row + 1) : "");
}

std::string RowFile::read(int64_t offset, int64_t bytes) const {
  if (!file_) return piped_.substr(offset, bytes);
  std::string contents(bytes, '\0');
  file_->read_at(offset, std::as_writable_bytes(std::span(contents)));
  return contents;
}

Json RowFile::parse(int64_t row) const {
  std::string text = read(rows_[row].offset, rows_[row].bytes);
  // The parser checks UTF-8 itself.
  if (encoding_.unit_bytes > 1) text = TextDecoder(encoding_, "the row").decode(text, /*is_last=*/true);
  try {
    return parse_loose_json(text, "the row");
  } catch (const InputError& error) {
    // The parser counts lines from the start of the row, so say that they are not the file's.
    std::string message = error.what();
    if (const size_t at = message.find("line "); at != std::string::npos) message.insert(at, "the row's ");
    reject(message);
  }
}

RowFiles::RowFiles(const std::vector<fs::path>& paths) {
  require(!paths.empty(), "there is no data; name a file with --data");
  for (const fs::path& path : paths) {
    refuse_hub_name(path);
    std::error_code ignored;
    require(!fs::is_fifo(path, ignored), path,
            " is a pipe, but training reads its data many times; save it as a file");
    starts_.push_back(starts_.back() + files_.emplace_back(path).size());
  }
}

std::string RowFiles::location(int64_t row) const {
  const size_t file = file_of(row);
  return files_[file].location(row - starts_[file]);
}

size_t RowFiles::file_of(int64_t row) const {
  return std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
}

}  // namespace shoal::data
