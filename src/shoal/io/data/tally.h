#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/random.h"
#include "shoal/io/data/scan.h"

namespace shoal::data {

// What the scan found in the rows for training, or in those for evaluation. A "stored row" is numbered as in
// the files, where dropped rows and the other part's count too, and a split row counts once.
struct Tally {
  struct Place {
    int64_t stored_row;
    std::optional<int64_t> window;  // Only if the stored row is split.
  };

  // Stored rows that share a fault.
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

  // Rows that follow one another in the files too, or the windows of one row.
  struct Stretch {
    int64_t first_row;
    int64_t first_stored_row;
    bool is_split;
  };
  std::vector<Stretch> stretches;

  // Dropped rows count in nothing else.
  int64_t empty_rows = 0;
  int64_t dropped_long_rows = 0;

  int64_t rows = 0;
  int64_t stored_rows = 0;
  int64_t tokens = 0;
  int64_t supervised_tokens = 0;
  int64_t longest_row = 0;  // Before it is cut.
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
