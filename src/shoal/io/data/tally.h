#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/random.h"
#include "shoal/io/data/scan.h"

namespace shoal::data {

// The totals of the scan over the training rows or the held-out ones, and the map from samples to rows. A
// "stored row" is an index into the files, so it also counts dropped rows and those of the other split.
struct Tally {
  struct Place {
    int64_t stored_row;
    std::optional<int64_t> window;  // Only if the stored row is split.
  };

  // The number of stored rows with some problem, and the first of them.
  struct Faulty {
    void add(int64_t stored_row) {
      if (count++ == 0) first = stored_row;
    }

    int64_t count = 0;
    int64_t first = 0;
  };

  void add(int64_t stored_row, const Finding& finding, int64_t seq_len);
  Place place_of(int64_t row) const;
  std::string summary(int64_t seq_len) const;

  // Consecutive samples that come from consecutive stored rows, or from the windows of one split row.
  struct Stretch {
    int64_t first_row;
    int64_t first_stored_row;
    bool is_split;
  };
  std::vector<Stretch> stretches;

  // Dropped rows are left out of all other counts.
  int64_t empty_rows = 0;
  int64_t dropped_long_rows = 0;

  int64_t rows = 0;
  int64_t stored_rows = 0;
  int64_t tokens = 0;
  int64_t supervised_tokens = 0;
  int64_t longest_row = 0;  // Before truncation or splitting.
  int64_t truncated_rows = 0;
  int64_t split_rows = 0;
  int64_t fully_masked_rows = 0;
  int64_t rows_lacking_reasoning = 0;
  Faulty cropped_unasked, never_ending;
  std::map<int32_t, int64_t> text_rows_by_end_token, id_rows_by_end_token;
  uint32_t formats = 0;
  RandomKey hash{0};
  RandomKey cropped_hash{0};
};

// As in "1 row" and "2 rows".
std::string counted(int64_t count, std::string_view noun);

}  // namespace shoal::data
