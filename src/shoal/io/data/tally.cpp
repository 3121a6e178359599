#include "shoal/io/data/tally.h"

#include <algorithm>

#include "shoal/core/error.h"
#include "shoal/io/data/formats.h"

namespace shoal::data {

void Tally::add(int64_t stored_row, const Finding& finding, int64_t seq_len) {
  if (finding.windows == 0) {
    ++(finding.uncut_tokens == 0 ? empty_rows : dropped_long_rows);
    return;
  }
  const bool is_split = finding.windows > 1;
  if (is_split || stretches.empty() || stretches.back().is_split ||
      stretches.back().first_stored_row - stretches.back().first_row != stored_row - rows) {
    stretches.push_back({rows, stored_row, is_split});
  }
  rows += finding.windows;
  ++stored_rows;
  tokens += is_split ? finding.uncut_tokens + finding.windows - 1 : std::min(finding.uncut_tokens, seq_len);
  supervised_tokens += finding.supervised_tokens;
  longest_row = std::max(longest_row, finding.uncut_tokens);
  if (finding.uncut_tokens > seq_len) ++(is_split ? split_rows : truncated_rows);
  fully_masked_rows += finding.masked_windows;
  rows_lacking_reasoning += finding.lacks_earlier_reasoning;
  if (finding.is_cropped_unasked != 0) cropped_unasked.add(stored_row);
  if (finding.never_ends != 0) never_ending.add(stored_row);
  if (finding.end_token != kIgnoredLabel) {
    ++(finding.is_text != 0 ? text_rows_by_end_token
                            : id_rows_by_end_token)[static_cast<int32_t>(finding.end_token)];
  }
  formats |= finding.format;
  hash = hash.with(finding.hash);
  cropped_hash = cropped_hash.with(finding.cropped_hash);
}

Tally::Place Tally::place_of(int64_t row) const {
  require(row >= 0 && row < rows, "there is no row ", row + 1, "; the data has ", rows);
  const Stretch& stretch = *std::prev(std::ranges::upper_bound(stretches, row, {}, &Stretch::first_row));
  const int64_t offset = row - stretch.first_row;
  return stretch.is_split ? Place{stretch.first_stored_row, offset}
                          : Place{stretch.first_stored_row + offset};
}

std::string Tally::summary(int64_t seq_len) const {
  const auto if_any = [](int64_t count, const auto&... words) { return count > 0 ? concat(words...) : ""; };
  return concat(
      counted(rows, "row"), if_any(rows, " of "), RowFormats::names(formats), ": ", counted(tokens, "token"),
      ", ", supervised_tokens, " trained; ",
      if_any(split_rows, split_rows, " split into ", rows - stored_rows + split_rows, ", "), truncated_rows,
      " truncated", if_any(truncated_rows, " to ", seq_len, " tokens (longest ", longest_row, ")"), ", ",
      fully_masked_rows, " fully masked, ",
      if_any(dropped_long_rows, dropped_long_rows, " dropped as too long, "), empty_rows, " dropped as empty",
      if_any(rows_lacking_reasoning, "; the chat template drops the reasoning of earlier turns in ",
             rows_lacking_reasoning));
}

std::string counted(int64_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace shoal::data
