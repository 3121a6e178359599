#include "shoal/nn/positions.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "shoal/backend/accelerator/device.h"

namespace shoal::nn {

at::Tensor Positions::ids(int64_t offset) const {
  std::vector<int64_t> ids;
  for (const SequenceSpan& span : spans_) {
    for (int64_t i = span.positions.begin; i < span.positions.end; ++i) ids.push_back(i + offset);
  }
  return accelerator::upload(ids);
}

const ops::Rotation& Positions::rotation(const Rope& rope) const {
  if (!rotations_.contains(&rope)) rotations_.emplace(&rope, rope.rotation(spans_));
  return rotations_.at(&rope);
}

// The bias is each head's slope times the key's position. With n the largest power of two up to the head
// count, the first n slopes halve every n / 8 heads, and the other heads take the values in between.
const at::Tensor& Positions::alibi(int64_t num_heads, int64_t head_dim) const {
  at::Tensor& bias = biases_[{num_heads, head_dim}];
  if (bias.defined()) return bias;
  const auto regular = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(num_heads)));
  std::vector<float> slopes;
  for (int64_t head = 0; head < num_heads; ++head) {
    const double steps =
        head < regular ? static_cast<double>(head + 1) : static_cast<double>(head - regular) + 0.5;
    slopes.push_back(static_cast<float>(std::exp2(-8 * steps / static_cast<double>(regular))));
  }
  int64_t length = 0;
  for (const SequenceSpan& span : spans_) length = std::max(length, span.positions.end);
  // Falcon was trained with these products rounded to bf16, and then scaled like the scores.
  const at::Tensor rounded =
      at::tensor(slopes, at::kFloat).to(at::kBFloat16).unsqueeze(1) * at::arange(length, at::kLong);
  bias = accelerator::upload(rounded).to(at::kFloat) / std::sqrt(head_dim);
  return bias;
}

}  // namespace shoal::nn
