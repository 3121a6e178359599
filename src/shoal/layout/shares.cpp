#include "shoal/layout/shares.h"

namespace shoal::layout {
namespace {

// A cut tensor is a sequence of rows, each of which spans the cut axis and all later ones.
class Rows {
 public:
  Rows(const TensorSpec& spec, const Share& share) {
    const int64_t inner = std::accumulate(spec.shape.begin() + spec.split.axis + 1, spec.shape.end(),
                                          int64_t{1}, std::multiplies<>());
    whole_size_ = spec.split.extent * inner;
    for (const Range& range : share) {
      held_.push_back({range.begin * inner, range.end * inner});
      share_size_ += range.size() * inner;
    }
  }

  std::vector<Range> runs(Range part) const {
    std::vector<Range> runs;
    for (int64_t row = part.begin / share_size_; row * share_size_ < part.end; ++row) {
      int64_t at = row * share_size_;
      for (const Range& held : held_) {
        const Range wanted = part.overlap({at, at + held.size()});
        const int64_t shift = row * whole_size_ + held.begin - at;
        at += held.size();
        if (wanted.empty()) continue;
        if (!runs.empty() && runs.back().end == wanted.begin + shift) {
          runs.back().end += wanted.size();
        } else {
          runs.push_back({wanted.begin + shift, wanted.end + shift});
        }
      }
    }
    return runs;
  }

 private:
  std::vector<Range> held_;  // Within a whole row.
  int64_t whole_size_ = 0;
  int64_t share_size_ = 0;
};

}  // namespace

std::vector<Range> whole_runs(const TensorSpec& spec, Range part) {
  if (part.empty()) return {};
  return spec.split.cuts() ? Rows(spec, spec.split.own()).runs(part) : std::vector{part};
}

}  // namespace shoal::layout
