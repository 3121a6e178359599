#include "shoal/parallel/tensor_parallel/partition.h"

#include <algorithm>

namespace shoal::tensor_parallel {
namespace {

using layout::Range;

// Divides `count` items into nearly equal parts, of which the first ones take the remainder.
Range part_of(int64_t count, int64_t parts, int64_t part) {
  const auto start = [&](int64_t i) { return i * (count / parts) + std::min(i, count % parts); };
  return {start(part), start(part + 1)};
}

std::vector<Range> partition_aligned(int64_t width, int ranks, int64_t alignment) {
  std::vector<Range> ranges;
  for (int rank = 0; rank < ranks; ++rank) {
    const Range blocks = part_of(width / alignment, ranks, rank);
    ranges.push_back({blocks.begin * alignment, rank + 1 == ranks ? width : blocks.end * alignment});
  }
  return ranges;
}

int64_t widest(const std::vector<Range>& ranges) { return std::ranges::max(ranges, {}, &Range::size).size(); }

}  // namespace

std::vector<Range> partition_width(int64_t width, int ranks) {
  std::vector<Range> fine = partition_aligned(width, ranks, width >= 8 * ranks ? 8 : 1);
  if (width < 16 * ranks) return fine;
  // Every rank waits for the one with the widest range, so aligning to 16 may widen that by 1/16 at most.
  std::vector<Range> coarse = partition_aligned(width, ranks, 16);
  return 16 * widest(coarse) <= 17 * widest(fine) ? coarse : fine;
}

std::vector<Heads> partition_heads(const Geometry& geometry, int ranks) {
  const int64_t keys = geometry.num_kv_heads;
  const int64_t group = geometry.num_heads / keys;
  std::vector<Heads> shares;
  if (ranks <= keys) {
    for (int rank = 0; rank < ranks; ++rank) {
      const Range key = part_of(keys, ranks, rank);
      shares.push_back({{key.begin * group, key.end * group}, key});
    }
    return shares;
  }
  for (int64_t key = 0; key < keys; ++key) {
    const int64_t holders = part_of(ranks, keys, keys - 1 - key).size();
    for (int64_t holder = 0; holder < holders; ++holder) {
      const Range query = part_of(group, holders, holder);
      shares.push_back({{key * group + query.begin, key * group + query.end}, {key, key + 1}});
    }
  }
  return shares;
}

layout::Share fused_share(const Geometry& geometry, const Heads& heads) {
  layout::Share share;
  const auto add = [&](int64_t first_head, Range range) {
    const Range rows{(first_head + range.begin) * geometry.head_dim,
                     (first_head + range.end) * geometry.head_dim};
    if (!share.empty() && share.back().end == rows.begin) {
      share.back().end = rows.end;
    } else {
      share.push_back(rows);
    }
  };
  if (!geometry.interleaved_qkv) {
    add(0, heads.query);
    add(geometry.num_heads, heads.key);
    add(geometry.num_heads + geometry.num_kv_heads, heads.key);
    return share;
  }
  const int64_t group = geometry.num_heads / geometry.num_kv_heads;
  for (int64_t key = heads.key.begin; key < heads.key.end; ++key) {
    add(2 * key, heads.query.overlap({key * group, (key + 1) * group}));
    add((key + 1) * group + 2 * key, {0, 2});
  }
  return share;
}

}  // namespace shoal::tensor_parallel
