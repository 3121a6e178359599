#include "shoal/io/data/scan.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "shoal/core/error.h"
#include "shoal/core/parallel.h"
#include "shoal/io/data/formats.h"

namespace shoal::data {
namespace {

constexpr int64_t kBatchRowsPerRank = 1024;

// Checks this rank's rows up to the first bad one. Other ranks' entries stay zero, so a sum gathers them.
std::vector<Finding> inspect_share(int64_t first, int64_t rows, const ScanShare& share,
                                   const std::function<Finding(int64_t)>& inspect) {
  std::vector<Finding> findings(rows);
  try {
    parallel_for(ceil_div(rows - share.index, share.count), [&](int64_t turn) {
      const int64_t at = turn * share.count + share.index;
      findings[at].is_bad = 1;  // Stays set if `inspect` throws.
      findings[at] = inspect(first + at);
    });
  } catch (const InputError&) {
    if (share.count == 1) throw;
  }
  return findings;
}

void gather(std::vector<Finding>& findings, const ScanShare& share) {
  const size_t bytes = findings.size() * sizeof(Finding);
  std::vector<int64_t> values(bytes / sizeof(int64_t));
  std::memcpy(values.data(), findings.data(), bytes);
  share.sum(values);
  std::memcpy(static_cast<void*>(findings.data()), values.data(), bytes);
}

}  // namespace

void scan_rows(int64_t rows, const ScanShare& share, const std::function<Finding(int64_t)>& inspect,
               const std::function<void(int64_t, const Finding&)>& record) {
  const int64_t batch_rows = kBatchRowsPerRank * share.count;
  for (int64_t first = 0; first < rows; first += batch_rows) {
    std::vector<Finding> findings = inspect_share(first, std::min(batch_rows, rows - first), share, inspect);
    if (share.count > 1) gather(findings, share);
    for (int64_t at = 0; at < std::ssize(findings); ++at) {
      if (findings[at].is_bad != 0) {
        inspect(first + at);  // Throws the same error as the rank that found it.
        fail("row ", first + at + 1, " is bad on another rank only; give every host the same data files");
      }
      record(first + at, findings[at]);
    }
  }
}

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
