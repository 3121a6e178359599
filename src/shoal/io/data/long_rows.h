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

// Splits, drops or truncates rows that have trained tokens beyond the sequence length.
namespace shoal::data {

struct RowStats;

enum class LongRows { Split, Drop, Truncate };

// The values of --long-rows.
inline constexpr std::array<std::string_view, 3> kLongRowsNames = {"split", "drop", "truncate"};

LongRows parse_long_rows(std::string_view name);

// A row is split into windows of seq_len tokens. Each begins with the last token of the one before, because
// a window's first token is not predicted. So every label is trained exactly once.
Sample window_of(const Sample& whole, int64_t window, int64_t seq_len);

// Truncates the sample unless it is to be split, and records its lengths and hashes.
void fit_to_length(Sample& sample, RowStats& stats, int64_t seq_len, std::optional<LongRows> long_rows);

// Caches recently read long documents, since tokenizing one again for each window would take quadratic time.
// Thread-safe.
class DocumentCache {
 public:
  // Null on a miss.
  std::shared_ptr<const Sample> find(int64_t row) const;

  // Evicts the oldest rows to make room. The new row is kept even if it alone exceeds the limit.
  void add(int64_t row, std::shared_ptr<const Sample> whole);

 private:
  mutable std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<const Sample>> samples_;
  std::deque<int64_t> oldest_first_;
  int64_t tokens_ = 0;
};

}  // namespace shoal::data
