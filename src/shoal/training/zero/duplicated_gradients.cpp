#include "shoal/training/zero/duplicated_gradients.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/layout/shares.h"

namespace shoal::zero {

void DuplicatedGradients::add(const layout::TensorSpec& spec, const at::Tensor& gradient) {
  const layout::Split& split = spec.split;
  if (!split.cuts()) {
    held_.push_back({gradient, elements_});
    elements_ += spec.elements();
    return;
  }
  for (const layout::Range& range : layout::copied_ranges(split)) {
    const int64_t begin = layout::count_below(split.own(), range.begin);
    if (layout::count_below(split.own(), range.end) > begin) {
      held_.push_back({gradient.narrow(split.axis, begin, range.size()), elements_});
    }
    elements_ += spec.whole_elements() / split.extent * range.size();
  }
}

void DuplicatedGradients::sum(comm::Communicator& group, std::string_view what) const {
  if (elements_ == 0) return;
  const at::Tensor sums = at::zeros({elements_}, accelerator::options(DType::Fp32));
  const auto offset_of = [&](const Held& held) {
    return sums.narrow(0, held.offset, held.gradient.numel()).view_as(held.gradient);
  };
  for (const Held& held : held_) offset_of(held).copy_(held.gradient);
  group.all_reduce(sums, comm::Reduction::Sum, what);
  for (const Held& held : held_) held.gradient.copy_(offset_of(held));
}

}  // namespace shoal::zero
