#include "shoal/ops/dropout.h"

#include "shoal/base/parallel.h"

namespace shoal::ops {

at::Tensor dropout(const at::Tensor& x, double probability, std::span<const int64_t> offsets,
                   std::span<const RandomKey> keys) {
  const at::Tensor dropped = at::empty(x.sizes(), at::kBool);
  for (size_t i = 0; i < keys.size(); ++i) {
    bool* mask = dropped.data_ptr<bool>() + offsets[i] * x.size(1);
    parallel_blocks((offsets[i + 1] - offsets[i]) * x.size(1), 1 << 15, [&](int64_t begin, int64_t end) {
      const RandomKey key = keys[i];
      for (int64_t element = begin; element < end; ++element) {
        mask[element] = key.uniform(element) < probability;
      }
    });
  }
  return x.masked_fill(dropped.to(x.device()), 0) / (1 - probability);
}

}  // namespace shoal::ops
