#include "shoal/nn/noise.h"

#include "shoal/backend/ops/dropout.h"

namespace shoal::nn {

std::vector<RandomKey> Noise::keys(const ForwardContext& context) const {
  std::vector<RandomKey> named = context.noise;
  for (RandomKey& key : named) key = key.with(name);
  return named;
}

at::Tensor Noise::dropout(const at::Tensor& x, const ForwardContext& context) const {
  return dropout(x, context, x.size(1), 0);
}

at::Tensor Noise::dropout(const at::Tensor& x, const ForwardContext& context, int64_t width,
                          int64_t first_column) const {
  if (!is_active(context)) return x;
  return ops::dropout(x, rate, ops::token_keys(context.offsets, keys(context), width, first_column));
}

at::Tensor Noise::jitter(const at::Tensor& x, const ForwardContext& context) const {
  if (!is_active(context)) return x;
  const at::Tensor draws =
      ops::uniform_rows(ops::token_keys(context.offsets, keys(context), x.size(1)), x.size(1));
  return x * (1 + rate * (2 * draws - 1)).to(x.scalar_type());
}

// The layer still runs for the sequences that skip it, since every rank must reach the same collectives.
at::Tensor Noise::layer_drop(const at::Tensor& input, const at::Tensor& output,
                             const ForwardContext& context) const {
  if (!is_active(context)) return output;
  // With a width of 0, all the tokens of a sequence draw the same number.
  const at::Tensor draws = ops::uniform_rows(ops::token_keys(context.offsets, keys(context), 0), 1);
  return at::where(draws < rate, input, output);
}

}  // namespace shoal::nn
