#include "shoal/io/data/scan.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "shoal/core/error.h"
#include "shoal/core/parallel.h"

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

}  // namespace shoal::data
