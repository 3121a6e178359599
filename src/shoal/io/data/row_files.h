#pragma once

#include <string>
#include <utility>
#include <vector>

#include "shoal/io/data/row_file.h"

namespace shoal::data {

// The rows of several files, numbered consecutively.
class RowFiles {
 public:
  explicit RowFiles(const std::vector<fs::path>& paths);

  int64_t size() const { return starts_.back(); }

  // The file that holds `row`, and the row's number in it.
  std::pair<const RowFile&, int64_t> find(int64_t row) const;

  std::string location(int64_t row) const;

 private:
  std::vector<RowFile> files_;
  std::vector<int64_t> starts_ = {0};
};

}  // namespace shoal::data
