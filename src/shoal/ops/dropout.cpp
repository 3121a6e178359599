#include "shoal/ops/dropout.h"

#include "shoal/accelerator/device.h"
#include "shoal/base/parallel.h"

namespace shoal::ops {

at::Tensor dropout(const at::Tensor& x, double probability, std::span<const int64_t> offsets,
                   std::span<const RandomKey> keys, int64_t first_column, int64_t width) {
  const at::Tensor dropped = at::empty(x.sizes(), at::kBool);
  for (size_t i = 0; i < keys.size(); ++i) {
    bool* mask = dropped.data_ptr<bool>() + offsets[i] * x.size(1);
    parallel_blocks(offsets[i + 1] - offsets[i], 16, [&, columns = x.size(1)](int64_t begin, int64_t end) {
      const RandomKey key = keys[i];
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t column = 0; column < columns; ++column) {
          mask[row * columns + column] = key.uniform(row * width + first_column + column) < probability;
        }
      }
    });
  }
  return x.masked_fill(accelerator::upload(dropped), 0) / (1 - probability);
}

}  // namespace shoal::ops
