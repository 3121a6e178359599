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

// Keys and values with a copy of each prefix before every sequence that continues it, as ATen's forms need.
struct WholeSequences {
  WholeSequences(const at::Tensor& own_keys, const at::Tensor& own_values, const AttentionShape& shape) {
    std::vector<int64_t> lengths;
    for (size_t i = 0; i + 1 < shape.offsets.size(); ++i) {
      lengths.push_back(shape.offsets[i + 1] - shape.offsets[i]);
      offsets.push_back(offsets.back() + prefix_of(shape.offsets, shape.prefixes, i).size() + lengths.back());
    }
    // A gather's backward would add up the copies' gradients in no fixed order on a GPU.
    const auto join = [&](const at::Tensor& all) {
      if (offsets == shape.offsets) return all;
      const Tensors own = all.split_with_sizes(lengths);
      Tensors parts;
      for (size_t i = 0; i < own.size(); ++i) {
        if (shape.prefixes[i] != kNoPrefix) parts.push_back(own[shape.prefixes[i]]);
        parts.push_back(own[i]);
      }
      return at::cat(parts);
    };
    keys = join(own_keys);
    values = join(own_values);
  }

  at::Tensor keys, values;
  std::vector<int64_t> offsets = {0};
};

// Calls attend(sequence, heads) with each sequence's queries, keys and values as [1, query heads, length,
// head size], and joins the results into [tokens, heads x head size]. The keys include any prefix.
template <typename Attend>
at::Tensor for_each_sequence(const Tensors& inputs, const AttentionShape& shape, const Attend& attend) {
  const int64_t query_heads = inputs[0].size(1) / shape.head_dim,
                kv_heads = inputs[1].size(1) / shape.head_dim;
  const WholeSequences whole(inputs[1], inputs[2], shape);
  Tensors results;
  for (size_t i = 0; i + 1 < shape.offsets.size(); ++i) {
    const auto heads = [&](const at::Tensor& all, const std::vector<int64_t>& offsets, int64_t count) {
      const at::Tensor own =
          all.slice(0, offsets[i], offsets[i + 1]).unflatten(1, {count, all.size(1) / count});
      return own.repeat_interleave(query_heads / count, 1).transpose(0, 1).unsqueeze(0);
    };
    const Tensors own = {heads(inputs[0], shape.offsets, query_heads),
                         heads(whole.keys, whole.offsets, kv_heads),
                         heads(whole.values, whole.offsets, kv_heads)};
    results.push_back(attend(i, own).squeeze(0).transpose(0, 1).flatten(1));
  }
  return at::cat(results);
}

// [queries, keys]: which keys each query of one sequence sees. The last query is at the last key's position.
at::Tensor visible_keys(const Tensors& heads, const AttentionShape& shape) {
  const int64_t queries = heads[0].size(2), keys = heads[1].size(2);
  return at::ones({queries, keys}, heads[0].options().dtype(at::kBool))
      .tril(keys - queries)
      .triu(keys - queries + 1 - shape.window.value_or(keys));
}

// ATen's attention has neither a cap nor sinks, and its dropout draws masks that depend on the batch.
bool needs_eager_form(const AttentionShape& shape) {
  return shape.dropout > 0 || shape.softcap > 0 || shape.sinks.defined();
}

// Builds the whole matrix of weights.
at::Tensor attend_eagerly(const Tensors& heads, const at::Tensor& mask, size_t sequence,
                          const AttentionShape& shape) {
  const at::Tensor scores = soft_cap(heads[0].matmul(heads[1].mT()) * shape.scale, shape.softcap);
  const at::Tensor weights = softmax_with_sinks(scores + mask, shape.sinks);
  if (shape.dropout == 0) return weights.matmul(heads[2]);
  const int64_t count = heads[0].size(1), length = heads[1].size(2);
  std::vector<RandomKey> rows;
  for (const RandomKey& head : std::span(shape.noise).subspan(sequence * count, count)) {
    for (int64_t position = length - heads[0].size(2); position < length; ++position) {
      rows.push_back(head.with(position));
    }
  }
  return dropout(weights.reshape({-1, length}), shape.dropout, rows).view(weights.sizes()).matmul(heads[2]);
}

at::Tensor plain(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  const Tensors wide = {queries.to(at::kFloat), keys.to(at::kFloat), values.to(at::kFloat)};
  const auto attend = [&](size_t sequence, const Tensors& heads) {
    const at::Tensor bias = shape.key_bias.defined()
                                ? shape.key_bias.narrow(1, 0, heads[1].size(2)).unsqueeze(1).unsqueeze(0)
                                : at::zeros({1, 1}, wide[0].options());
    const at::Tensor mask =
        at::where(visible_keys(heads, shape), bias, -std::numeric_limits<float>::infinity());
    if (needs_eager_form(shape)) return attend_eagerly(heads, mask, sequence, shape);
    return at::scaled_dot_product_attention(heads[0], heads[1], heads[2], mask, /*dropout_p=*/0,
                                            /*is_causal=*/false, shape.scale);
  };
  return for_each_sequence(wide, shape, attend).to(queries.scalar_type());
}

at::Tensor tuned(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  const CpuAttention attention{queries, keys, values, shape};
  const CpuAttention::Result result = attention.forward();
  Tensors inputs = {queries, keys, values};
  if (shape.sinks.defined()) inputs.push_back(shape.sinks);
  return attach_backward(result.out, inputs,
                         [=](const at::Tensor& gradient) { return attention.backward(result, gradient); });
}

// Passes no mask and keeps the inputs' dtype, which lets ATen choose a fused kernel. A sequence with a prefix
// needs one, because ATen's own causal mask puts the first query at the first key.
at::Tensor fused(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  return for_each_sequence({queries, keys, values}, shape, [&](size_t /*sequence*/, const Tensors& heads) {
    const bool has_prefix = heads[1].size(2) > heads[0].size(2);
    const auto mask = has_prefix ? std::optional(visible_keys(heads, shape)) : std::nullopt;
    return at::scaled_dot_product_attention(heads[0], heads[1], heads[2], mask, /*dropout_p=*/0,
                                            /*is_causal=*/!has_prefix, shape.scale);
  });
}

at::Tensor flash(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                 const AttentionShape& shape) {
  const WholeSequences whole(keys, values, shape);
  const RaggedOffsets offsets(shape.offsets);
  const auto heads = [&](const at::Tensor& all) {
    return all.contiguous().unflatten(1, {-1, shape.head_dim});
  };
  return flash_attention(heads(queries), heads(whole.keys), heads(whole.values),
                         {offsets, shape.prefixes.empty() ? offsets : RaggedOffsets(whole.offsets),
                          shape.scale, shape.window})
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
          .in_bf16 = queries.scalar_type() == at::kBFloat16,
          .pairs = accelerator::pair_multiplier(),
          .dropout = shape.dropout,
          .noise = shape.noise,
          .softcap = shape.softcap,
          .sinks = floats_or_null(shape.sinks),
          .key_bias = matrix_or_empty(shape.key_bias),
          .prefixes = shape.prefixes};
}

}  // namespace

at::Tensor attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                     const AttentionShape& shape) {
  ensure(!shape.sinks.defined() || shape.sinks.numel() * shape.head_dim == queries.size(1),
         "attention needs one sink for each query head");
  const bool is_ordinary = !shape.key_bias.defined() && !needs_eager_form(shape);
  if (has_flash_attention(queries, shape.head_dim) && is_ordinary && values.size(1) == keys.size(1)) {
    return flash(queries, keys, values, shape);
  }
  if (accelerator::capabilities_for(queries) != nullptr && is_ordinary && !shape.window) {
    return fused(queries, keys, values, shape);
  }
  if (!accelerator::has_cpu_kernels(queries)) return plain(queries, keys, values, shape);
  return tuned(queries.contiguous(), keys.contiguous(), values.contiguous(), shape);
}

at::Tensor softmax_with_sinks(const at::Tensor& scores, const at::Tensor& sinks) {
  if (!sinks.defined()) return scores.softmax(-1);
  const at::Tensor column = sinks.view({-1, 1, 1}).expand_as(scores.narrow(-1, 0, 1));
  return at::cat({scores, column}, -1).softmax(-1).narrow(-1, 0, scores.size(-1));
}

CpuAttention::Result CpuAttention::forward() const {
  const int64_t tokens = queries.size(0), group = queries.size(1) / keys.size(1);
  Result result{at::empty({tokens, group * values.size(1)}, queries.options()),
                at::empty({queries.size(1) / shape.head_dim, tokens}, queries.options().dtype(at::kFloat))};
  kernels::attend(describe(*this), matrix_of(result.out), result.logsumexp.data_ptr<float>());
  return result;
}

std::vector<at::Tensor> CpuAttention::backward(const Result& result, const at::Tensor& gradient) const {
  const at::Tensor of_queries = at::empty_like(queries);
  const at::Tensor of_keys = at::zeros_like(queries, at::kFloat);
  const at::Tensor of_values = at::zeros_like(result.out, at::kFloat);
  const at::Tensor of_sinks = shape.sinks.defined() ? at::empty_like(result.logsumexp) : at::Tensor();
  kernels::attend_backward(describe(*this), matrix_of(result.out), result.logsumexp.data_ptr<float>(),
                           {matrix_of(gradient), matrix_of(of_queries), matrix_of(of_keys),
                            matrix_of(of_values), floats_or_null(of_sinks)});
  const auto by_kv_head = [&](const at::Tensor& by_query_head) {
    const at::Tensor groups =
        by_query_head.unflatten(1, {keys.size(1) / shape.head_dim, queries.size(1) / keys.size(1), -1});
    return groups.sum(2).flatten(1).to(keys.scalar_type());
  };
  Tensors gradients = {of_queries, by_kv_head(of_keys), by_kv_head(of_values)};
  if (of_sinks.defined()) gradients.push_back(of_sinks.sum(1));
  return gradients;
}

}  // namespace shoal::ops
