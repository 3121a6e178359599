#include "shoal/io/hub/strided.h"

#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>

#include "shoal/core/parallel.h"

namespace shoal::hub {
namespace {

constexpr int64_t kMaxSpanBytes = 1 << 20;
constexpr int64_t kBytesWorthACall = 2048;  // Copying this much takes about as long as a system call.

class Gatherer {
 public:
  Gatherer(const TensorSource& storage, StridedView view)
      : storage_(storage),
        width_(storage.tensor.element_bytes()),
        shape_(std::move(view.shape)),
        strides_(std::move(view.strides)),
        out_strides_(contiguous_strides(shape_)) {}

  // Halves the axis with the longest stride, until what is left is worth reading in one piece.
  void run(int64_t offset, std::byte* into) {
    int64_t count = 1, span = 1;
    size_t outer = 0;
    bool is_in_order = true;
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      if (shape_[axis] == 1) continue;
      if (count == 1 || strides_[axis] > strides_[outer]) outer = axis;
      count *= shape_[axis];
      span += (shape_[axis] - 1) * strides_[axis];
      is_in_order &= strides_[axis] == out_strides_[axis];
    }
    if (is_in_order && span == count) return storage_.read(offset, std::span(into, count * width_));
    const int64_t extent = shape_[outer];
    if (span * width_ <= std::min(kMaxSpanBytes, 2 * count * width_ + kBytesWorthACall * (extent - 1))) {
      buffer_.resize(span * width_);
      storage_.read(offset, buffer_);
      return copy(0, buffer_.data(), into);
    }
    const int64_t half = shape_[outer] = extent / 2;
    run(offset, into);
    shape_[outer] = extent - half;
    run(offset + half * strides_[outer], into + half * out_strides_[outer] * width_);
    shape_[outer] = extent;
  }

 private:
  void copy(size_t axis, const std::byte* from, std::byte* to) const {
    const bool is_last = axis + 1 == shape_.size();
    if (is_last && strides_[axis] == 1) {
      std::memcpy(to, from, shape_[axis] * width_);
      return;
    }
    for (int64_t i = 0; i < shape_[axis]; ++i) {
      const std::byte* next = from + i * strides_[axis] * width_;
      if (is_last) {
        std::memcpy(to + i * width_, next, width_);
      } else {
        copy(axis + 1, next, to + i * out_strides_[axis] * width_);
      }
    }
  }

  const TensorSource& storage_;
  int64_t width_;
  std::vector<int64_t> shape_;  // Of the part that is being read.
  std::vector<int64_t> strides_, out_strides_;
  std::vector<std::byte> buffer_;
};

// The ranges that were read ahead last, each of another tensor.
class Windows {
 public:
  struct Window {
    int64_t tensor;
    layout::Range range;
    std::vector<std::byte> bytes;
  };

  std::shared_ptr<const Window> find(int64_t tensor) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(windows_, tensor, &Window::tensor);
    return found == windows_.end() ? nullptr : *found;
  }

  void keep(std::shared_ptr<const Window> window) {
    const std::lock_guard lock(mutex_);
    std::erase_if(windows_, [&](const auto& other) { return other->tensor == window->tensor; });
    if (windows_.size() == kCount) windows_.pop_front();
    windows_.push_back(std::move(window));
  }

 private:
  static constexpr size_t kCount = 4;

  std::mutex mutex_;
  std::deque<std::shared_ptr<const Window>> windows_;
};

void read_ahead(const TensorSource& source, int64_t id, int64_t first, std::span<std::byte> into) {
  static Windows windows;
  const int64_t width = source.tensor.element_bytes(), row = source.tensor.shape.back();
  const int64_t most = layout::kChunkElements / row * row;
  layout::Range wanted{first, first + std::ssize(into) / width};
  const auto take_from = [&](const Windows::Window& window) {
    if (wanted.begin < window.range.begin || wanted.begin >= window.range.end) return;
    const int64_t count = wanted.overlap(window.range).size();
    std::memcpy(into.data(), &window.bytes[(wanted.begin - window.range.begin) * width], count * width);
    into = into.subspan(count * width);
    wanted.begin += count;
  };
  const std::shared_ptr<const Windows::Window> last = windows.find(id);
  if (last) take_from(*last);
  if (wanted.empty()) return;
  layout::Range rows{wanted.begin / row * row, round_up(wanted.end, row)};
  if (2 * rows.size() > most) return source.read(wanted.begin, into);
  if (last && last->range.end == rows.begin) {
    const int64_t longer = std::clamp(2 * last->range.size(), rows.size(), most);
    rows.end = std::min(rows.begin + longer, source.tensor.elements());
  }
  Windows::Window window{id, rows, std::vector<std::byte>(rows.size() * width)};
  source.read(rows.begin, window.bytes);
  take_from(window);
  windows.keep(std::make_shared<const Windows::Window>(std::move(window)));
}

}  // namespace

std::vector<int64_t> contiguous_strides(std::span<const int64_t> shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

void for_each_box(std::span<const int64_t> shape, layout::Range range,
                  const std::function<void(const Box&, int64_t before)>& visit) {
  const std::vector<int64_t> strides = contiguous_strides(shape);
  for (int64_t at = range.begin; at < range.end;) {
    // The box has one index on the axes before this one, and all indices on those after it.
    size_t cut = 0;
    while (at % strides[cut] != 0 || strides[cut] > range.end - at) ++cut;
    Box box(shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const int64_t index = at / strides[axis] % shape[axis];
      box[axis] = {index, axis < cut ? index + 1 : shape[axis]};
    }
    box[cut].end = std::min(shape[cut], box[cut].begin + (range.end - at) / strides[cut]);
    visit(box, at - range.begin);
    at += box[cut].size() * strides[cut];
  }
}

void gather(const TensorSource& storage, StridedView view, std::byte* into) {
  const int64_t offset = view.offset;
  Gatherer(storage, std::move(view)).run(offset, into);
}

TensorSource with_read_ahead(TensorSource source) {
  static std::atomic<int64_t> sources = 0;
  TensorSource result = source;
  result.read = std::bind_front(read_ahead, std::move(source), sources++);
  return result;
}

}  // namespace shoal::hub
