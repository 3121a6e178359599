#include "shoal/data/row_splitter.h"

#include <limits>
#include <utility>

#include "shoal/base/error.h"

namespace shoal::data {
namespace {

bool is_line_break(char32_t unit) { return unit == '\n' || unit == '\r'; }

// Byte-order marks count, since joining files with `cat` leaves them between rows.
bool is_filler(char32_t unit) {
  return unit == ' ' || unit == '\t' || is_line_break(unit) || unit == ',' || unit == 0xEF || unit == 0xBB ||
         unit == 0xBF || unit == 0xFEFF;
}

// What people leave between rows, known by its first character.
std::string_view remedy_for(char32_t unit) {
  if (unit == '`') return "; remove the Markdown fence";
  if (unit == '/' || unit == '#') return "; JSON has no comments, so remove this one";
  return "";
}

char32_t unit_at(std::string_view bytes, size_t at, Encoding encoding) {
  const char32_t first = static_cast<unsigned char>(bytes[at]);
  if (encoding == Encoding::Utf8) return first;
  const char32_t second = static_cast<unsigned char>(bytes[at + 1]);
  return encoding == Encoding::Utf16Big ? first << 8 | second : second << 8 | first;
}

}  // namespace

RowSplitter::RowSplitter(fs::path path, Encoding encoding)
    : path_(std::move(path)), encoding_(encoding), unit_bytes_(encoding == Encoding::Utf8 ? 1 : 2) {}

void RowSplitter::feed(std::string_view bytes) {
  for (size_t at = 0; at + unit_bytes_ <= bytes.size(); at += unit_bytes_, offset_ += unit_bytes_) {
    const char32_t unit = unit_at(bytes, at, encoding_);
    if (place_ == Place::BetweenRows) {
      between_rows(unit);
    } else if (place_ == Place::InRow) {
      in_row(unit);
    } else {
      in_string(unit);
    }
    if (unit == '\r' || (unit == '\n' && previous_unit_ != '\r')) ++line_;
    previous_unit_ = unit;
  }
}

std::vector<RowExtent> RowSplitter::finish() {
  if (place_ != Place::BetweenRows) {
    reject(path_, " line ", rows_.back().line, ": the row that starts here has no closing brace");
  }
  require(!in_array_, path_, " ends before the ] that closes its array; it may have been cut short");
  rows_.shrink_to_fit();
  return std::move(rows_);
}

void RowSplitter::between_rows(char32_t unit) {
  if (unit == '{') {
    rows_.push_back({.offset = offset_, .line = line_});
    open_braces_ = 1;
    place_ = Place::InRow;
  } else if (unit == (in_array_ ? U']' : U'[')) {
    in_array_ = !in_array_;
  } else if (!is_filler(unit)) {
    reject(path_, " line ", line_, R"(: expected a row, which is a JSON object such as {"text": "..."})",
           remedy_for(unit));
  }
}

void RowSplitter::in_row(char32_t unit) {
  if (unit == '"') {
    place_ = Place::InString;
  } else if (unit == '{') {
    ++open_braces_;
  } else if (unit == '}' && --open_braces_ == 0) {
    RowExtent& row = rows_.back();
    const int64_t bytes = offset_ + unit_bytes_ - row.offset;
    if (bytes > std::numeric_limits<uint32_t>::max()) {
      reject(path_, " line ", row.line, ": the row is over 4 GiB; split it into several");
    }
    row.bytes = bytes;
    place_ = Place::BetweenRows;
  }
}

void RowSplitter::in_string(char32_t unit) {
  if (is_line_break(unit)) {
    reject(path_, " line ", line_,
           R"(: a string is still open at the end of the line; in a string, write a quote as \" and a line )"
           R"(break as \n)");
  } else if (place_ == Place::InEscape) {
    place_ = Place::InString;
  } else if (unit == '\\') {
    place_ = Place::InEscape;
  } else if (unit == '"') {
    place_ = Place::InRow;
  }
}

}  // namespace shoal::data
