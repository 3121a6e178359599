#include "shoal/nn/lora_update.h"

#include "shoal/backend/accelerator/device.h"

namespace shoal::nn {
namespace {

ops::PackedWeight pack_in_fp32(const at::Tensor& matrix) {
  ops::PackedWeight packed(matrix.size(0), matrix.size(1), DType::Fp32);
  packed.set_rows(0, matrix);
  return packed;
}

// Concatenates one vector of every layer, filling in `neutral` for layers that lack it.
at::Tensor join_vectors(std::span<const PackedLora::Part> parts, at::Tensor LoraUpdate::* vector,
                        float neutral) {
  std::vector<at::Tensor> vectors;
  bool any = false;
  for (const auto& [width, update] : parts) {
    const bool has_own = update && ((*update).*vector).defined();
    vectors.push_back(has_own ? (*update).*vector : at::full({width}, neutral, at::kFloat));
    any |= has_own;
  }
  return any ? at::cat(vectors).to(accelerator::device()) : at::Tensor();
}

}  // namespace

PackedLora::PackedLora(std::span<const Part> parts)
    : gains_(join_vectors(parts, &LoraUpdate::gains, 1)), bias_(join_vectors(parts, &LoraUpdate::bias, 0)) {
  std::vector<at::Tensor> downs, ups;
  for (const auto& [width, update] : parts) {
    if (update) downs.push_back(update->down);
    ups.push_back(update ? update->up : at::empty({width, 0}, at::kFloat));
  }
  down_ = pack_in_fp32(at::cat(downs));
  up_ = pack_in_fp32(at::block_diag(ups));
}

void PackedLora::apply(const at::Tensor& x, const at::Tensor& output) const {
  output.add_(ops::linear(ops::linear(x, *down_), *up_));
  if (gains_.defined()) output.mul_(gains_);
  if (bias_.defined()) output.add_(bias_);
}

}  // namespace shoal::nn
