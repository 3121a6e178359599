#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "shoal/core/encoding.h"
#include "shoal/core/file.h"

namespace shoal::data {

// The position of a row in its file.
struct RowExtent {
  int64_t offset;
  uint32_t bytes;
  uint32_t line;
};

// Finds where each JSON object of a file starts and ends, without parsing it. It tracks only strings and
// braces, so it handles JSON Lines, one array, and concatenated indented objects alike.
class RowSplitter {
 public:
  // `path` is for messages.
  RowSplitter(fs::path path, TextEncoding encoding);

  // Takes the next raw bytes of the file. A chunk may end anywhere.
  void feed(std::string_view bytes);
  std::vector<RowExtent> finish();

 private:
  enum class Place { BetweenRows, InRow, InString, InEscape };

  // Each takes the next byte of the text as UTF-8.
  void between_rows(unsigned char byte);
  void in_row(unsigned char byte);
  void in_string(unsigned char byte);

  fs::path path_;
  TextDecoder decoder_;
  int64_t unit_bytes_;
  std::vector<RowExtent> rows_;
  Place place_ = Place::BetweenRows;
  bool in_array_ = false;
  int64_t open_braces_ = 0;
  int64_t offset_ = 0;
  uint32_t line_ = 1;
  uint32_t first_broken_line_ = 0;  // Where a string of this row first ran past a line's end, or 0.
  unsigned char previous_byte_ = 0;
};

}  // namespace shoal::data
