#include "shoal/core/layout/shares.h"

#include <set>

namespace shoal::layout {
namespace {

// Views a split tensor as a matrix whose rows each span the split dimension and all later dimensions. A share
// then holds the same ranges of every row.
class Rows {
 public:
  Rows(const TensorSpec& spec, int rank) : Rows(spec, spec.split.shares[rank], spec.split.extent) {}

  Rows(const TensorSpec& spec, const Share& share, int64_t extent) {
    const int64_t inner = std::accumulate(spec.shape.begin() + spec.split.axis + 1, spec.shape.end(),
                                          int64_t{1}, std::multiplies<>());
    for (const Range& range : share) held_.push_back({range.begin * inner, range.end * inner});
    whole_size_ = extent * inner;
    share_size_ = count_below(held_, whole_size_);
  }

  Range share_within(Range whole) const {
    const auto below = [&](int64_t index) {
      return index / whole_size_ * share_size_ + count_below(held_, index % whole_size_);
    };
    return {below(whole.begin), below(whole.end)};
  }

  std::vector<Range> runs(Range part) const {
    std::vector<Range> runs;
    for (int64_t row = part.begin / share_size_; row * share_size_ < part.end; ++row) {
      for (const Stripes& run : in_row(row, part, 1)) {
        if (runs.empty() || runs.back().end != run.whole.begin) runs.push_back({run.whole.begin, 0});
        runs.back().end = run.whole.begin + run.length;
      }
    }
    return runs;
  }

  std::vector<Stripes> stripes(Range part) const {
    std::vector<Stripes> all;
    for (int64_t row = part.begin / share_size_; row * share_size_ < part.end;) {
      const int64_t full_rows = row * share_size_ < part.begin ? 0 : part.end / share_size_ - row;
      const int64_t count = std::max<int64_t>(1, full_rows);
      for (const Stripes& stripes : in_row(row, part, count)) all.push_back(stripes);
      row += count;
    }
    return all;
  }

 private:
  // The runs of `part` in one row, each repeated in `count` rows.
  std::vector<Stripes> in_row(int64_t row, Range part, int64_t count) const {
    std::vector<Stripes> runs;
    int64_t at = row * share_size_;
    for (const Range& held : held_) {
      const Range wanted = part.overlap({at, at + held.size()});
      const int64_t in_whole = row * whole_size_ + held.begin + wanted.begin - at;
      if (!wanted.empty()) {
        runs.push_back({count, wanted.size(), {wanted.begin, share_size_}, {in_whole, whole_size_}});
      }
      at += held.size();
    }
    return runs;
  }

  Share held_;  // The elements held, as offsets within an unsplit row.
  int64_t whole_size_;
  int64_t share_size_;
};

bool holds(const Share& share, Range range) {
  return count_below(share, range.end) > count_below(share, range.begin);
}

// Divides the split dimension at every index where some share begins or ends.
std::vector<Range> segments_of(const Split& split) {
  std::set<int64_t> ends;
  for (const Share& share : split.shares) {
    for (const Range& range : share) ends.insert({range.begin, range.end});
  }
  std::vector<Range> segments;
  for (const int64_t end : ends) {
    if (end > 0) segments.push_back({segments.empty() ? 0 : segments.back().end, end});
  }
  return segments;
}

}  // namespace

std::vector<Range> whole_runs(const TensorSpec& spec, Range part) {
  if (part.empty()) return {};
  return spec.split.cuts() ? Rows(spec, spec.split.rank).runs(part) : std::vector{part};
}

Range share_within(const TensorSpec& spec, int rank, Range whole) {
  return spec.split.cuts() ? Rows(spec, rank).share_within(whole) : whole;
}

std::vector<Stripes> stripes_of(const TensorSpec& spec, int rank, Range part) {
  if (part.empty()) return {};
  if (spec.split.cuts()) return Rows(spec, rank).stripes(part);
  const Stripes::Side side{part.begin, part.size()};
  return {{1, part.size(), side, side}};
}

std::vector<Range> first_held(const TensorSpec& spec, int rank, Range part) {
  const Split& split = spec.split;
  if (part.empty() || (!split.cuts() && rank > 0)) return {};
  if (!split.cuts()) return {part};
  const Share& own = split.shares[rank];
  const int64_t extent = count_below(own, split.extent);
  Share first;  // Local indices along the split dimension.
  for (const Range& segment : segments_of(split)) {
    const auto holder =
        std::ranges::find_if(split.shares, [&](const Share& share) { return holds(share, segment); });
    if (holder - split.shares.begin() != rank) continue;
    first.push_back({count_below(own, segment.begin), count_below(own, segment.end)});
  }
  if (first.empty()) return {};
  if (count_below(first, extent) == extent) return {part};
  const Rows rows(spec, first, extent);
  return rows.runs(rows.share_within(part));
}

std::vector<Range> copied_ranges(const Split& split) {
  std::vector<Range> segments = segments_of(split);
  std::erase_if(segments, [&](const Range& segment) {
    return std::ranges::count_if(split.shares, [&](const Share& share) { return holds(share, segment); }) < 2;
  });
  return segments;
}

int64_t count_below(const Share& share, int64_t index) {
  int64_t count = 0;
  for (const Range& range : share) count += range.overlap({0, index}).size();
  return count;
}

}  // namespace shoal::layout
