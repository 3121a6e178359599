#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/encoding.h"
#include "shoal/core/error.h"
#include "shoal/core/file.h"
#include "shoal/core/json.h"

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

// Random access to the JSON objects of one file. Reads are thread-safe.
class RowFile {
 public:
  // Reads through the file once to find its rows; there must be at least one. Only a pipe is held in memory.
  explicit RowFile(fs::path path);

  int64_t size() const { return std::ssize(rows_); }

  // As in `"data.jsonl" line 7`.
  std::string location(int64_t row) const;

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
  std::string read(int64_t offset, int64_t bytes) const;
  Json parse(int64_t row) const;

  fs::path path_;
  std::optional<File> file_;  // Empty for a pipe.
  std::string piped_;
  TextEncoding encoding_;
  std::vector<RowExtent> rows_;
};

// The rows of several files, numbered consecutively. See RowFile for the methods.
class RowFiles {
 public:
  explicit RowFiles(const std::vector<fs::path>& paths);

  int64_t size() const { return starts_.back(); }
  std::string location(int64_t row) const;

  template <typename Use>
  auto with_row(int64_t row, const Use& use) const {
    const size_t file = file_of(row);
    return files_[file].with_row(row - starts_[file], use);
  }

 private:
  size_t file_of(int64_t row) const;

  std::vector<RowFile> files_;
  std::vector<int64_t> starts_ = {0};
};

// Recognizes data that is not a JSON file, and rejects it with a command that converts it.

// Rejects a path that does not exist and looks like a hub data set's "owner/name".
void refuse_hub_name(const fs::path& path);

// Rejects Parquet, CSV, compressed files and the like. `start` is the file's first bytes.
void refuse_foreign_file(const fs::path& path, std::string_view start);

}  // namespace shoal::data
