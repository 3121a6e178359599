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

}  // namespace shoal::data
