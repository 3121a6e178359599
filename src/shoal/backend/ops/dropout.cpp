#include "shoal/backend/ops/dropout.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/parallel.h"

namespace shoal::ops {
namespace {

// A logical shift. ATen has only signed integers, whose shift extends the sign.
at::Tensor shift_right(const at::Tensor& bits, int count) {
  return at::bitwise_right_shift(bits, count).bitwise_and_(static_cast<int64_t>(UINT64_MAX >> count));
}

at::Tensor dropout_mask(const at::Tensor& x, double probability, std::span<const RandomKey> keys) {
  const int64_t columns = x.size(1);
  if (!accelerator::has_cpu_kernels(x)) return uniform_rows(keys, columns) < probability;
  at::Tensor mask = at::empty(x.sizes(), at::kBool);
  bool* cells = mask.data_ptr<bool>();
  parallel_blocks(std::ssize(keys), 16, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const RandomKey key = keys[row];
      for (int64_t column = 0; column < columns; ++column) {
        cells[row * columns + column] = key.uniform(column) < probability;
      }
    }
  });
  return mask;
}

}  // namespace

// This is RandomKey::uniform in tensor operations, so that a GPU need not wait for numbers from the host.
at::Tensor uniform_rows(std::span<const RandomKey> keys, int64_t columns) {
  std::vector<int64_t> states;
  states.reserve(keys.size());
  for (const RandomKey& key : keys) states.push_back(static_cast<int64_t>(key.state()));
  const at::Tensor starts = accelerator::upload(states).unsqueeze(1);
  const at::Tensor bits =
      starts + at::arange(1, columns + 1, starts.options()) * static_cast<int64_t>(RandomKey::kIncrement);
  bits.bitwise_xor_(shift_right(bits, 30)).mul_(static_cast<int64_t>(RandomKey::kFirstMultiplier));
  bits.bitwise_xor_(shift_right(bits, 27)).mul_(static_cast<int64_t>(RandomKey::kSecondMultiplier));
  bits.bitwise_xor_(shift_right(bits, 31));
  return shift_right(bits, 11).to(at::kDouble).mul_(0x1p-53);
}

std::vector<RandomKey> token_keys(std::span<const int64_t> offsets, std::span<const RandomKey> keys,
                                  int64_t width, int64_t first_column) {
  std::vector<RandomKey> of_tokens;
  of_tokens.reserve(offsets.back());
  for (size_t sequence = 0; sequence < keys.size(); ++sequence) {
    for (int64_t position = 0; position < offsets[sequence + 1] - offsets[sequence]; ++position) {
      of_tokens.push_back(keys[sequence].skip(position * width + first_column));
    }
  }
  return of_tokens;
}

at::Tensor dropout(const at::Tensor& x, double probability, std::span<const RandomKey> keys) {
  return x.masked_fill(dropout_mask(x, probability, keys), 0) / (1 - probability);
}

}  // namespace shoal::ops
