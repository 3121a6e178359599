#include "shoal/io/data/row_files.h"

#include <algorithm>

#include "shoal/io/data/foreign_files.h"

namespace shoal::data {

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

std::pair<const RowFile&, int64_t> RowFiles::find(int64_t row) const {
  const int64_t file = std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
  return {files_[file], row - starts_[file]};
}

std::string RowFiles::location(int64_t row) const {
  const auto [file, number] = find(row);
  return file.location(number);
}

}  // namespace shoal::data
