#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/error.h"
#include "shoal/core/json.h"
#include "shoal/io/data/row_splitter.h"

namespace shoal::data {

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

}  // namespace shoal::data
