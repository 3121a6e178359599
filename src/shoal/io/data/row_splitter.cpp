#include "shoal/io/data/row_splitter.h"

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

}  // namespace shoal::data
