#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "shoal/base/encoding.h"
#include "shoal/base/file.h"

namespace shoal::data {

// Where a row lies in its file. This is all that is kept of it.
struct RowExtent {
  int64_t offset;
  uint32_t bytes;
  uint32_t line;
};

// Finds the JSON objects of a file that arrives in pieces, without parsing them. It follows only strings and
// braces, so JSON Lines, an array and indented objects one after another are all the same to it.
class RowSplitter {
 public:
  // `path` is for messages.
  RowSplitter(fs::path path, Encoding encoding);

  // Every piece but the last holds whole code units.
  void feed(std::string_view bytes);
  std::vector<RowExtent> finish();

 private:
  enum class Place { BetweenRows, InRow, InString, InEscape };

  void between_rows(char32_t unit);
  void in_row(char32_t unit);
  void in_string(char32_t unit);

  fs::path path_;
  Encoding encoding_;
  int64_t unit_bytes_;
  std::vector<RowExtent> rows_;
  Place place_ = Place::BetweenRows;
  bool in_array_ = false;
  int64_t open_braces_ = 0;
  int64_t offset_ = 0;
  uint32_t line_ = 1;
  char32_t previous_unit_ = 0;
};

}  // namespace shoal::data
