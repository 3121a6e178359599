#include "shoal/io/data/long_rows.h"

#include <algorithm>

#include "shoal/core/parallel.h"
#include "shoal/core/random.h"
#include "shoal/core/strings.h"
#include "shoal/io/data/scan.h"

namespace shoal::data {
namespace {

constexpr int64_t kCachedTokens = int64_t{1} << 26;  // 512 MiB of ids and labels.

uint64_t hash_of(const Sample& sample) {
  RandomKey hash(sample.ids.size());
  for (size_t at = 0; at < sample.ids.size(); ++at) {
    hash = hash.with(static_cast<uint64_t>(sample.ids[at]) << 32 | static_cast<uint32_t>(sample.labels[at]));
  }
  return hash.bits(0);
}

}  // namespace

LongRows parse_long_rows(std::string_view name) {
  const auto* found = std::ranges::find(kLongRowsNames, to_lower(name));
  require(found != kLongRowsNames.end(), "--long-rows is \"", name, "\"; use one of ", join(kLongRowsNames));
  return static_cast<LongRows>(found - kLongRowsNames.begin());
}

Sample window_of(const Sample& whole, int64_t window, int64_t seq_len) {
  const int64_t begin = window * (seq_len - 1);
  const int64_t end = std::min(begin + seq_len, std::ssize(whole.ids));
  return {{whole.ids.begin() + begin, whole.ids.begin() + end},
          {whole.labels.begin() + begin, whole.labels.begin() + end}};
}

void fit_to_length(Sample& sample, RowStats& stats, int64_t seq_len, std::optional<LongRows> long_rows) {
  stats.uncut_tokens = std::ssize(sample.ids);
  stats.supervised_tokens = supervised_tokens(sample);
  if (stats.uncut_tokens <= seq_len) {
    stats.hash = stats.truncated_hash = static_cast<int64_t>(hash_of(sample));
    stats.windows = sample.ids.empty() ? 0 : 1;
    stats.masked_windows = stats.supervised_tokens == 0 ? stats.windows : 0;
    return;
  }
  Sample first = window_of(sample, 0, seq_len);
  const bool is_long = supervised_tokens(first) < stats.supervised_tokens;
  stats.hash = stats.truncated_hash = static_cast<int64_t>(hash_of(first));
  stats.loses_labels = is_long && !long_rows ? 1 : 0;
  if (is_long && long_rows == LongRows::Split) {
    stats.windows = ceil_div(stats.uncut_tokens - 1, seq_len - 1);
    stats.hash = static_cast<int64_t>(RandomKey(hash_of(sample)).bits(seq_len));
  } else {
    stats.windows = is_long && long_rows == LongRows::Drop ? 0 : 1;
    sample = std::move(first);
  }
  stats.supervised_tokens = supervised_tokens(sample);
  for (int64_t window = 0; window < stats.windows; ++window) {
    if (supervised_tokens(window_of(sample, window, seq_len)) == 0) ++stats.masked_windows;
  }
}

std::shared_ptr<const Sample> DocumentCache::find(int64_t row) const {
  const std::scoped_lock lock(mutex_);
  const auto found = samples_.find(row);
  return found == samples_.end() ? nullptr : found->second;
}

void DocumentCache::add(int64_t row, std::shared_ptr<const Sample> whole) {
  const std::scoped_lock lock(mutex_);
  const int64_t tokens = std::ssize(whole->ids);
  if (!samples_.emplace(row, std::move(whole)).second) return;
  tokens_ += tokens;
  for (; tokens_ > kCachedTokens && !oldest_first_.empty(); oldest_first_.pop_front()) {
    tokens_ -= std::ssize(samples_.extract(oldest_first_.front()).mapped()->ids);
  }
  oldest_first_.push_back(row);
}

}  // namespace shoal::data
