#pragma once

#include <cstdint>
#include <functional>

#include "shoal/io/data/dataset.h"

namespace shoal::data {

// The result of checking one row. All members are int64_t, because ranks exchange it as an array of those.
struct Finding {
  int64_t is_bad = 0;
  int64_t uncut_tokens = 0;
  int64_t windows = 0;  // The samples that it yields: 0 if dropped, and several if split.
  int64_t masked_windows = 0;
  int64_t supervised_tokens = 0;
  int64_t is_cropped_unasked = 0;  // Truncation drops trained tokens, and no flag allowed that.
  int64_t end_token = 0;           // kIgnoredLabel if it has none.
  int64_t never_ends = 0;
  int64_t lacks_earlier_reasoning = 0;
  int64_t is_text = 0;
  int64_t hash = 0;          // Of all its windows.
  int64_t cropped_hash = 0;  // Of the first window only.
  int64_t format = 0;
  int64_t columns = 0;
};

// Spreads inspect(row) over the ranks and their threads, and calls record(row, finding) for every row, in
// order, on every rank. If `inspect` rejects rows, every rank throws the InputError of the first.
void scan_rows(int64_t rows, const ScanShare& share, const std::function<Finding(int64_t)>& inspect,
               const std::function<void(int64_t, const Finding&)>& record);

}  // namespace shoal::data
