#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "shoal/io/data/sample.h"

// Rows that have trained tokens beyond the sequence length.
namespace shoal::data {

struct Finding;

enum class LongRows { Split, Drop, Truncate };

// The values of --long-rows.
inline constexpr std::array<std::string_view, 3> kLongRowsNames = {"split", "drop", "truncate"};

LongRows parse_long_rows(std::string_view name);

// A row is split into windows of seq_len tokens. Each begins with the last token of the one before, because
// a window's first token is not predicted. So every label is trained exactly once.
Sample window_of(const Sample& whole, int64_t window, int64_t seq_len);

// Truncates the sample unless it is to be split, and notes its lengths and hashes in the finding.
void fit_to_length(Sample& sample, Finding& finding, int64_t seq_len, std::optional<LongRows> long_rows);

// The tokens of the long rows that were read last. Tokenizing a document again for each of its windows would
// take quadratic time. Threads may share a cache.
class DocumentCache {
 public:
  // Null if it is not here.
  std::shared_ptr<const Sample> find(int64_t row) const;

  // The oldest rows make room for it, and it stays even if it is larger than the cache.
  void add(int64_t row, std::shared_ptr<const Sample> whole);

 private:
  mutable std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<const Sample>> samples_;
  std::deque<int64_t> oldest_first_;
  int64_t tokens_ = 0;
};

}  // namespace shoal::data
