#include "shoal/backend/ops/flash_attention.h"

#include <algorithm>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/autograd.h"

namespace shoal::ops {

RaggedOffsets::RaggedOffsets(const std::vector<int64_t>& offsets)
    : on_device(accelerator::upload(std::vector<int32_t>(offsets.begin(), offsets.end()))) {
  for (size_t i = 1; i < offsets.size(); ++i) longest = std::max(longest, offsets[i] - offsets[i - 1]);
}

bool has_flash_attention(const at::Tensor& sample, int64_t head_dim) {
  const accelerator::DeviceCapabilities* capabilities = accelerator::capabilities_for(sample);
  // Some GPUs have no backward pass for wider heads.
  return capabilities != nullptr && capabilities->flash_attention && sample.scalar_type() != at::kFloat &&
         head_dim % 8 == 0 && head_dim <= 192;
}

at::Tensor flash_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                           const FlashShape& shape) {
  const std::optional<double> scale = shape.scale;
  // The keys that a query sees before its own, and after it.
  const std::optional<int64_t> before = shape.window ? std::optional(*shape.window - 1) : std::nullopt;
  const std::optional<int64_t> after = shape.window ? std::optional<int64_t>(0) : std::nullopt;
  const auto results = at::_flash_attention_forward(
      queries.detach(), keys.detach(), values.detach(), shape.queries.on_device, shape.keys.on_device,
      shape.queries.longest, shape.keys.longest, /*dropout_p=*/0, /*is_causal=*/true,
      /*return_debug_mask=*/false, scale, before, after);
  return attach_backward(
      std::get<0>(results), {queries, keys, values}, [=](const at::Tensor& gradient) -> Tensors {
        const auto& [out, logsumexp, random_state, unused, debug_mask] = results;
        const auto [of_queries, of_keys, of_values] = at::_flash_attention_backward(
            gradient, queries, keys, values, out, logsumexp, shape.queries.on_device, shape.keys.on_device,
            shape.queries.longest, shape.keys.longest, /*dropout_p=*/0, /*is_causal=*/true, random_state,
            unused, scale, before, after);
        return {of_queries, of_keys, of_values};
      });
}

}  // namespace shoal::ops
