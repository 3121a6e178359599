#include "shoal/io/data/row_file.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "shoal/core/error.h"

namespace shoal::data {
namespace {

bool is_line_break(unsigned char byte) { return byte == '\n' || byte == '\r'; }

// Byte-order marks count, since joining files with `cat` leaves them between rows.
bool is_filler(unsigned char byte) {
  return byte == ' ' || byte == '\t' || is_line_break(byte) || byte == ',' || byte == 0xEF || byte == 0xBB ||
         byte == 0xBF;
}

// Advice for common text between rows, recognized by its first character.
std::string_view remedy_for(unsigned char byte) {
  if (byte == '`') return "; remove the Markdown fence";
  if (byte == '/' || byte == '#') return "; JSON has no comments, so remove this one";
  return "";
}

[[noreturn]] void refuse_open_string(const fs::path& path, uint32_t line) {
  reject(path, " line ", line,
         R"(: a string is still open at the end of the line; in a string, write a quote as \" and a line )"
         R"(break as \n)");
}

// The number of file bytes behind one byte of the decoded UTF-8. A character's first byte counts for all.
int64_t stored_bytes(unsigned char byte, int64_t unit_bytes) {
  if (unit_bytes == 1) return 1;
  if ((byte & 0xC0) == 0x80) return 0;
  return byte >= 0xF0 ? 4 : unit_bytes;
}

constexpr int64_t kPieceBytes = 1 << 20;
constexpr int64_t kSniffedBytes = 256;

}  // namespace

RowSplitter::RowSplitter(fs::path path, TextEncoding encoding)
    : path_(std::move(path)), decoder_(encoding, concat(path_)), unit_bytes_(encoding.unit_bytes) {}

void RowSplitter::feed(std::string_view bytes) {
  for (const unsigned char byte : decoder_.decode(bytes, /*is_last=*/false)) {
    if (place_ == Place::BetweenRows) {
      between_rows(byte);
    } else if (place_ == Place::InRow) {
      in_row(byte);
    } else {
      in_string(byte);
    }
    if (byte == '\r' || (byte == '\n' && previous_byte_ != '\r')) ++line_;
    previous_byte_ = byte;
    offset_ += stored_bytes(byte, unit_bytes_);
  }
}

std::vector<RowExtent> RowSplitter::finish() {
  decoder_.decode({}, /*is_last=*/true);
  if (place_ != Place::BetweenRows) {
    if (first_broken_line_ != 0) refuse_open_string(path_, first_broken_line_);
    reject(path_, " line ", rows_.back().line, ": the row that starts here has no closing brace");
  }
  require(!in_array_, path_, " ends before the ] that closes its array; it may have been cut short");
  rows_.shrink_to_fit();
  return std::move(rows_);
}

void RowSplitter::between_rows(unsigned char byte) {
  if (byte == '{') {
    rows_.push_back({.offset = offset_, .line = line_});
    open_braces_ = 1;
    first_broken_line_ = 0;
    place_ = Place::InRow;
  } else if (in_array_ ? byte == ']' : byte == '[') {
    in_array_ = !in_array_;
  } else if (!is_filler(byte)) {
    reject(path_, " line ", line_, R"(: expected a row, which is a JSON object such as {"text": "..."})",
           remedy_for(byte));
  }
}

void RowSplitter::in_row(unsigned char byte) {
  if (byte == '"') {
    place_ = Place::InString;
  } else if (byte == '{') {
    ++open_braces_;
  } else if (byte == '}' && --open_braces_ == 0) {
    RowExtent& row = rows_.back();
    const int64_t bytes = offset_ + unit_bytes_ - row.offset;
    if (bytes > std::numeric_limits<uint32_t>::max()) {
      reject(path_, " line ", row.line, ": the row is over 4 GiB; split it into several");
    }
    row.bytes = bytes;
    place_ = Place::BetweenRows;
  }
}

void RowSplitter::in_string(unsigned char byte) {
  if (is_line_break(byte)) {
    // Readers of JSON Lines cut at line breaks first, so only in an array can a string hold one.
    if (!in_array_) refuse_open_string(path_, line_);
    if (first_broken_line_ == 0) first_broken_line_ = line_;
  }
  if (place_ == Place::InEscape) {
    place_ = Place::InString;
  } else if (byte == '\\') {
    place_ = Place::InEscape;
  } else if (byte == '"') {
    place_ = Place::InRow;
  }
}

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
