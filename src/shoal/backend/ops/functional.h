// The stateless operations of a decoder's layers, as in torch.nn.functional. All are differentiable.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "shoal/backend/ops/matmul.h"
#include "shoal/backend/ops/parameter.h"

namespace shoal::ops {

// Training's product of x [tokens, inputs] with `scale` times a dense weight, which may be stored transposed,
// plus the bias unless it is null. Backward adds to the parameters' gradient buffers directly. In fp32 on the
// CPU, the result has the bits of generation's product with the same weight packed.
at::Tensor linear(const at::Tensor& x, Parameter& weight, Parameter* bias = nullptr, float scale = 1,
                  const ForwardOptions& options = {});

// The same with a weight [outputs, inputs] that autograd tracks.
at::Tensor linear(const at::Tensor& x, const at::Tensor& weight);

// Looks up the table's row for each id. As in PyTorch, the padding id's row gets no gradient from the lookup.
at::Tensor embedding(const at::Tensor& ids, Parameter& table, std::optional<int64_t> padding_id);

// RMSNorm over each run of x that is as long as the weight: a whole row, or each head of it. A
// `zero_centered` weight scales by 1 + weight, as in Gemma. The operation that takes the result may recompute
// it in backward, so the weight must be unsharded during that operation's backward too.
at::Tensor rms_norm(const at::Tensor& x, Parameter& weight, float epsilon, bool zero_centered = false);

// The same without a weight, over each run of `width` values.
at::Tensor rms_norm(const at::Tensor& x, int64_t width, float epsilon);

// LayerNorm over each run of x that is as long as the weight: a whole row, or each head of it. The bias may
// be null.
at::Tensor layer_norm(const at::Tensor& x, Parameter& weight, Parameter* bias, float epsilon);

struct Rotation {
  at::Tensor cos, sin;       // fp32 [tokens, pairs]
  int64_t head_dim;          // At least 2 x pairs. The rest of each head is not rotated.
  bool interleaved = false;  // Pair i is the elements 2i and 2i + 1 of a head, rather than i and i + pairs.
};

// RoPE on x [tokens, heads x head size].
at::Tensor rotate(const at::Tensor& x, const Rotation& rotation);

}  // namespace shoal::ops
