#include "shoal/backend/ops/attention.h"

#include <limits>

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/cpu_attention.h"
#include "shoal/backend/ops/dropout.h"
#include "shoal/backend/ops/flash_attention.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

// [1, query heads, length, head size]
at::Tensor heads_of_sequence(const at::Tensor& all, size_t sequence, int64_t query_width,
                             const AttentionShape& shape) {
  const at::Tensor heads =
      all.slice(0, shape.offsets[sequence], shape.offsets[sequence + 1]).unflatten(1, {-1, shape.head_dim});
  return heads.repeat_interleave(query_width / all.size(1), 1).transpose(0, 1).unsqueeze(0);
}

// ATen's attention draws masks of its own, which would depend on the batch. This one makes all the weights.
at::Tensor attend_with_dropout(const Tensors& heads, const at::Tensor& mask, size_t sequence,
                               const AttentionShape& shape) {
  const int64_t count = heads[0].size(1), length = heads[0].size(2);
  std::vector<RandomKey> rows;
  for (const RandomKey& head : std::span(shape.noise).subspan(sequence * count, count)) {
    for (int64_t position = 0; position < length; ++position) rows.push_back(head.with(position));
  }
  const at::Tensor weights = (heads[0].matmul(heads[1].mT()) * shape.scale + mask).softmax(-1);
  return dropout(weights.view({-1, length}), shape.dropout, rows).view(weights.sizes()).matmul(heads[2]);
}

at::Tensor plain(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  const Tensors wide = {queries.to(at::kFloat), keys.to(at::kFloat), values.to(at::kFloat)};
  Tensors results;
  for (size_t i = 0; i + 1 < shape.offsets.size(); ++i) {
    const int64_t length = shape.offsets[i + 1] - shape.offsets[i];
    const auto by_head = [&](const at::Tensor& all) {
      return heads_of_sequence(all, i, queries.size(1), shape);
    };
    const at::Tensor visible = at::ones({length, length}, queries.options().dtype(at::kBool))
                                   .tril()
                                   .triu(1 - shape.window.value_or(length));
    const at::Tensor bias = shape.key_bias.defined()
                                ? shape.key_bias.narrow(1, 0, length).unsqueeze(1).unsqueeze(0)
                                : at::zeros({1, 1}, wide[0].options());
    const at::Tensor mask = at::where(visible, bias, -std::numeric_limits<float>::infinity());
    const Tensors heads = {by_head(wide[0]), by_head(wide[1]), by_head(wide[2])};
    const at::Tensor mixed = shape.dropout > 0 ? attend_with_dropout(heads, mask, i, shape)
                                               : at::scaled_dot_product_attention(
                                                     heads[0], heads[1], heads[2], mask,
                                                     /*dropout_p=*/0, /*is_causal=*/false, shape.scale);
    results.push_back(mixed.squeeze(0).transpose(0, 1).flatten(1));
  }
  return at::cat(results).to(queries.scalar_type());
}

at::Tensor tuned(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  const CpuAttention attention{queries, keys, values, shape};
  const CpuAttention::Result result = attention.forward();
  return attach_backward(result.out, {queries, keys, values},
                         [=](const at::Tensor& gradient) { return attention.backward(result, gradient); });
}

// Sequence by sequence, with no mask and in their own dtype, which lets ATen choose a fused kernel.
at::Tensor fused(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  Tensors results;
  for (size_t i = 0; i + 1 < shape.offsets.size(); ++i) {
    const auto heads = [&](const at::Tensor& all) {
      return heads_of_sequence(all, i, queries.size(1), shape);
    };
    const at::Tensor mixed =
        at::scaled_dot_product_attention(heads(queries), heads(keys), heads(values), /*attn_mask=*/{},
                                         /*dropout_p=*/0, /*is_causal=*/true, shape.scale);
    results.push_back(mixed.squeeze(0).transpose(0, 1).flatten(1));
  }
  return at::cat(results);
}

at::Tensor flash(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  const RaggedOffsets offsets(shape.offsets);
  const auto heads = [&](const at::Tensor& all) {
    return all.contiguous().unflatten(1, {-1, shape.head_dim});
  };
  return flash_attention(heads(queries), heads(keys), heads(values),
                         {offsets, offsets, shape.scale, shape.window})
      .flatten(1);
}

}  // namespace

at::Tensor attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                     const AttentionShape& shape) {
  const bool is_ordinary = !shape.key_bias.defined() && shape.dropout == 0;
  if (has_flash_attention(queries, shape.head_dim) && is_ordinary) {
    return flash(queries, keys, values, shape);
  }
  if (accelerator::fast_forms_for(queries) != nullptr && is_ordinary && !shape.window) {
    return fused(queries, keys, values, shape);
  }
  if (!accelerator::has_cpu_kernels(queries) || shape.key_bias.defined()) {
    return plain(queries, keys, values, shape);
  }
  return tuned(queries.contiguous(), keys.contiguous(), values.contiguous(), shape);
}

}  // namespace shoal::ops
