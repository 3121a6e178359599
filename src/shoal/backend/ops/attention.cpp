#include "shoal/backend/ops/attention.h"

#include <limits>

#include "shoal/backend/accelerator/pair_multiplier.h"
#include "shoal/backend/kernels/cpu/attention.h"
#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/dropout.h"
#include "shoal/backend/ops/flash_attention.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

// Calls attend(sequence, heads) with each sequence's queries, keys and values as [1, query heads, length,
// head_dim], and joins the results into [tokens, heads x head_dim].
template <typename Attend>
at::Tensor for_each_sequence(const Tensors& inputs, const AttentionShape& shape, const Attend& attend) {
  Tensors results;
  for (size_t i = 0; i + 1 < shape.offsets.size(); ++i) {
    Tensors heads;
    for (const at::Tensor& all : inputs) {
      const at::Tensor own =
          all.slice(0, shape.offsets[i], shape.offsets[i + 1]).unflatten(1, {-1, shape.head_dim});
      heads.push_back(own.repeat_interleave(inputs[0].size(1) / all.size(1), 1).transpose(0, 1).unsqueeze(0));
    }
    results.push_back(attend(i, heads).squeeze(0).transpose(0, 1).flatten(1));
  }
  return at::cat(results);
}

// Builds the whole matrix of weights. ATen's attention cannot cap scores, and its dropout draws masks that
// depend on the batch.
at::Tensor attend_eagerly(const Tensors& heads, const at::Tensor& mask, size_t sequence,
                          const AttentionShape& shape) {
  const at::Tensor scores = soft_cap(heads[0].matmul(heads[1].mT()) * shape.scale, shape.softcap);
  const at::Tensor weights = (scores + mask).softmax(-1);
  if (shape.dropout == 0) return weights.matmul(heads[2]);
  const int64_t count = heads[0].size(1), length = heads[0].size(2);
  std::vector<RandomKey> rows;
  for (const RandomKey& head : std::span(shape.noise).subspan(sequence * count, count)) {
    for (int64_t position = 0; position < length; ++position) rows.push_back(head.with(position));
  }
  return dropout(weights.view({-1, length}), shape.dropout, rows).view(weights.sizes()).matmul(heads[2]);
}

at::Tensor plain(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  const Tensors wide = {queries.to(at::kFloat), keys.to(at::kFloat), values.to(at::kFloat)};
  const auto attend = [&](size_t sequence, const Tensors& heads) {
    const int64_t length = heads[0].size(2);
    const at::Tensor visible = at::ones({length, length}, queries.options().dtype(at::kBool))
                                   .tril()
                                   .triu(1 - shape.window.value_or(length));
    const at::Tensor bias = shape.key_bias.defined()
                                ? shape.key_bias.narrow(1, 0, length).unsqueeze(1).unsqueeze(0)
                                : at::zeros({1, 1}, wide[0].options());
    const at::Tensor mask = at::where(visible, bias, -std::numeric_limits<float>::infinity());
    if (shape.dropout > 0 || shape.softcap > 0) return attend_eagerly(heads, mask, sequence, shape);
    return at::scaled_dot_product_attention(heads[0], heads[1], heads[2], mask, /*dropout_p=*/0,
                                            /*is_causal=*/false, shape.scale);
  };
  return for_each_sequence(wide, shape, attend).to(queries.scalar_type());
}

at::Tensor tuned(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  const CpuAttention attention{queries, keys, values, shape};
  const CpuAttention::Result result = attention.forward();
  return attach_backward(result.out, {queries, keys, values},
                         [=](const at::Tensor& gradient) { return attention.backward(result, gradient); });
}

// Passes no mask and keeps the inputs' dtype, which lets ATen choose a fused kernel.
at::Tensor fused(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  return for_each_sequence({queries, keys, values}, shape, [&](size_t /*sequence*/, const Tensors& heads) {
    return at::scaled_dot_product_attention(heads[0], heads[1], heads[2], /*attn_mask=*/{}, /*dropout_p=*/0,
                                            /*is_causal=*/true, shape.scale);
  });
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

kernels::Attention describe(const CpuAttention& attention) {
  const auto& [queries, keys, values, shape] = attention;
  return {.queries = matrix_of(queries),
          .keys = matrix_of(keys),
          .values = matrix_of(values),
          .offsets = shape.offsets,
          .head_dim = shape.head_dim,
          .window = shape.window.value_or(queries.size(0)),
          .scale = shape.scale,
          .pairs = queries.scalar_type() == at::kBFloat16 ? accelerator::pair_multiplier() : nullptr,
          .dropout = shape.dropout,
          .noise = shape.noise,
          .softcap = shape.softcap};
}

}  // namespace

at::Tensor attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                     const AttentionShape& shape) {
  const bool is_ordinary = !shape.key_bias.defined() && shape.dropout == 0 && shape.softcap == 0;
  if (has_flash_attention(queries, shape.head_dim) && is_ordinary) {
    return flash(queries, keys, values, shape);
  }
  if (accelerator::capabilities_for(queries) != nullptr && is_ordinary && !shape.window) {
    return fused(queries, keys, values, shape);
  }
  if (!accelerator::has_cpu_kernels(queries) || shape.key_bias.defined()) {
    return plain(queries, keys, values, shape);
  }
  return tuned(queries.contiguous(), keys.contiguous(), values.contiguous(), shape);
}

CpuAttention::Result CpuAttention::forward() const {
  Result result{at::empty_like(queries), at::empty({queries.size(1) / shape.head_dim, queries.size(0)},
                                                   queries.options().dtype(at::kFloat))};
  kernels::attend(describe(*this), matrix_of(result.out), result.logsumexp.data_ptr<float>());
  return result;
}

std::vector<at::Tensor> CpuAttention::backward(const Result& result, const at::Tensor& gradient) const {
  const at::Tensor of_queries = at::empty_like(queries);
  const at::Tensor of_keys = at::zeros_like(queries, at::kFloat);
  const at::Tensor of_values = at::zeros_like(queries, at::kFloat);
  kernels::attend_backward(
      describe(*this), matrix_of(result.out), result.logsumexp.data_ptr<float>(),
      {matrix_of(gradient), matrix_of(of_queries), matrix_of(of_keys), matrix_of(of_values)});
  const auto by_kv_head = [&](const at::Tensor& by_query_head) {
    const at::Tensor groups = by_query_head.unflatten(1, {keys.size(1) / shape.head_dim, -1, shape.head_dim});
    return groups.sum(2).flatten(1).to(keys.scalar_type());
  };
  return {of_queries, by_kv_head(of_keys), by_kv_head(of_values)};
}

}  // namespace shoal::ops
