#include "shoal/backend/ops/paged_attention.h"

#include <limits>
#include <vector>

#include "shoal/backend/kernels/cpu/paged_attention.h"
#include "shoal/backend/kernels/gpu/head_dims.h"
#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/attention.h"
#include "shoal/backend/ops/cache_memory.h"
#include "shoal/backend/ops/device_chunks.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

using layout::kBlockTokens;

// The plain form takes a chunk's queries in parts with at most this many scores. GPUs run it for latent
// attention, where 128 heads, 2,048 queries and 32,768 keys would otherwise take 32 GiB for each tensor.
constexpr int64_t kMostPlainScores = 1 << 25;

void check_chunks(const PagedAttention& attention, int64_t tokens, int64_t blocks) {
  for (const layout::PagedChunk& chunk : attention.chunks) {
    const int64_t end = chunk.cached + chunk.count;
    ensure(chunk.cached >= 0 && chunk.count > 0 && std::ssize(chunk.blocks) * kBlockTokens >= end,
           chunk.blocks.size(), " blocks cannot hold positions ", chunk.cached, " to ", end);
    for (const int32_t block : std::span(chunk.blocks).subspan(attention.first_seen(chunk) / kBlockTokens)) {
      ensure(block >= 0 && block < blocks, "there is no block ", block, " among ", blocks);
    }
    ensure(!attention.key_bias.defined() || attention.key_bias.size(1) >= end,
           "the key bias ends before position ", end);
    tokens -= chunk.count;
  }
  ensure(tokens == 0, "the chunks do not add up to the tokens");
}

void check(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values, const KvCache& cache,
           const PagedAttention& attention) {
  const KvShape& shape = cache.shape();
  const int64_t kv_width = shape.num_kv_heads * shape.head_dim;
  for (const at::Tensor* tensor : {&queries, &keys, &values, &attention.key_bias, &attention.sinks}) {
    ensure(!tensor->defined() || tensor->scalar_type() == at::kFloat, "paged attention takes fp32 tensors");
  }
  ensure(queries.size(1) % kv_width == 0, "queries ", queries.sizes(), " do not fit the cache");
  ensure(values.defined() == (keys.defined() && shape.latent_dim == 0),
         "values go with keys, except in a cache of latents");
  for (const at::Tensor* tensor : {&keys, &values}) {
    ensure(!tensor->defined() || (tensor->size(0) == queries.size(0) && tensor->size(1) == kv_width),
           "the keys or values do not fit the queries and the cache");
  }
  for (const at::Tensor* tensor : {&attention.key_bias, &attention.sinks}) {
    ensure(!tensor->defined() || tensor->size(0) * shape.head_dim == queries.size(1),
           "the key bias and the sinks need an entry for each query head");
  }
  ensure(attention.layer >= 0 && attention.layer < shape.layers, "the cache has no layer ", attention.layer);
  ensure(attention.window.value_or(1) > 0, "a window must hold a key");
  check_chunks(attention, queries.size(0), cache.storage().size(0));
}

// Returns the cache block, and the slot within it, for each of the given positions of a sequence.
c10::List<std::optional<at::Tensor>> places_of(const layout::PagedChunk& chunk, const at::Tensor& positions) {
  const at::Tensor table = accelerator::upload(chunk.blocks).to(at::kLong);
  return {table.index_select(0, positions.floor_divide(kBlockTokens)), positions.remainder(kBlockTokens)};
}

// `queries` and the result are [tokens, heads x head size].
at::Tensor attend_chunk(const at::Tensor& queries, const KvCache& cache, const layout::PagedChunk& chunk,
                        const PagedAttention& attention) {
  const int64_t first = attention.first_seen(chunk), length = chunk.cached + chunk.count - first;
  const at::Tensor positions = at::arange(first, first + length, queries.options().dtype(at::kLong));
  const auto places = places_of(chunk, positions);
  const auto gather = [&](const at::Tensor& cached) {  // [KV heads, length, head size]
    return cached.index(places).to(at::kFloat).transpose(0, 1);
  };
  // The query heads that share a KV head become the rows of one product, so no key is copied for each of
  // them.
  const auto multiply = [&](const at::Tensor& by_head, const at::Tensor& by_kv_head) {
    const at::Tensor rows = by_head.reshape({by_kv_head.size(0), -1, by_head.size(2)});
    return at::bmm(rows, by_kv_head).view({by_head.size(0), chunk.count, -1});
  };
  const at::Tensor heads = queries.unflatten(1, {-1, cache.shape().head_dim}).transpose(0, 1);
  at::Tensor scores = multiply(heads, gather(cache.keys(attention.layer)).mT()) * attention.scale;
  scores = soft_cap(scores, attention.softcap);
  if (attention.key_bias.defined()) scores += attention.key_bias.narrow(1, first, length).unsqueeze(1);
  const at::Tensor age = positions.slice(0, length - chunk.count).unsqueeze(1) - positions;
  scores.masked_fill_(age.lt(0) | age.ge(attention.window.value_or(length)),
                      -std::numeric_limits<float>::infinity());
  const at::Tensor weights = softmax_with_sinks(scores, attention.sinks);
  return multiply(weights, gather(cache.values(attention.layer))).transpose(0, 1).flatten(1);
}

// `cached` is [blocks, kBlockTokens, KV heads, head size].
void store_chunks(const at::Tensor& rows, const at::Tensor& cached,
                  std::span<const layout::PagedChunk> chunks) {
  int64_t first = 0;
  for (const layout::PagedChunk& chunk : chunks) {
    const at::Tensor positions =
        at::arange(chunk.cached, chunk.cached + chunk.count, rows.options().dtype(at::kLong));
    const at::Tensor heads = rows.narrow(0, first, chunk.count).unflatten(1, {-1, cached.size(3)});
    cached.index_put_(places_of(chunk, positions), heads.to(cached.scalar_type()));
    first += chunk.count;
  }
}

void plain_paged(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values, KvCache& cache,
                 const PagedAttention& attention, const at::Tensor& out) {
  if (keys.defined()) store_chunks(keys, cache.keys(attention.layer), attention.chunks);
  if (values.defined()) store_chunks(values, cache.values(attention.layer), attention.chunks);
  int64_t first = 0;
  const int64_t heads = queries.size(1) / cache.shape().head_dim;
  for (layout::PagedChunk part : attention.chunks) {
    const int64_t end = part.cached + part.count;
    const int64_t step =
        std::max<int64_t>(kMostPlainScores / (heads * (end - attention.first_seen(part))), 1);
    for (; part.cached < end; part.cached += part.count, first += part.count) {
      part.count = std::min(step, end - part.cached);
      out.narrow(0, first, part.count)
          .copy_(attend_chunk(queries.narrow(0, first, part.count), cache, part, attention));
    }
  }
}

at::Tensor contiguous_rows_if_defined(const at::Tensor& matrix) {
  return matrix.defined() ? with_contiguous_rows(matrix) : matrix;
}

void tuned_paged(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values, KvCache& cache,
                 const PagedAttention& attention, const at::Tensor& out) {
  const at::Tensor bias = contiguous_rows_if_defined(attention.key_bias);
  kernels::attend_paged({.queries = matrix_of(queries),
                         .keys = matrix_or_empty(keys),
                         .values = matrix_or_empty(values),
                         .cache = cache.layer(attention.layer),
                         .chunks = attention.chunks,
                         .window = attention.window.value_or(std::numeric_limits<int64_t>::max()),
                         .scale = attention.scale,
                         .key_bias = matrix_or_empty(bias),
                         .softcap = attention.softcap,
                         .sinks = floats_or_null(attention.sinks)},
                        matrix_of(out));
}

}  // namespace

KvCache::KvCache(const KvShape& shape, int64_t blocks) : shape_(shape) {
  const std::vector<int64_t> sizes = {blocks, shape.layers, shape.num_kv_heads, shape.parts(),
                                      kBlockTokens * shape.head_dim};
  storage_ = reserve_cache_memory(sizes, shape.dtype);
}

kernels::KvLayer KvCache::layer(int64_t index) const {
  return {array_of(storage_) + index * storage_.stride(1), storage_.stride(0), shape_.num_kv_heads,
          shape_.head_dim, shape_.latent_dim};
}

at::Tensor KvCache::keys(int64_t layer) const {
  return storage_.select(1, layer).select(2, 0).unflatten(2, {-1, kBlockTokens}).permute({0, 3, 1, 2});
}

at::Tensor KvCache::values(int64_t layer) const {
  if (shape_.latent_dim > 0) return keys(layer).narrow(3, 0, shape_.latent_dim);
  return storage_.select(1, layer).select(2, 1).unflatten(2, {kBlockTokens, -1}).transpose(1, 2);
}

at::Tensor paged_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                           KvCache& cache, const PagedAttention& attention) {
  check(queries, keys, values, cache, attention);
  const kernels::KvLayer layer = cache.layer(attention.layer);
  const at::Tensor query_rows = with_contiguous_rows(queries);
  const at::Tensor key_rows = contiguous_rows_if_defined(keys),
                   value_rows = contiguous_rows_if_defined(values);
  at::Tensor out =
      at::empty({queries.size(0), queries.size(1) / layer.head_dim * layer.value_dim()}, queries.options());
  if (attention.on_device != nullptr && kernels::gpu::takes_head_dim(layer.head_dim) &&
      layer.latent_dim == 0) {
    attention.on_device->attend(query_rows, key_rows, value_rows, cache, attention, out);
  } else {
    (accelerator::has_cpu_kernels(queries) ? tuned_paged : plain_paged)(query_rows, key_rows, value_rows,
                                                                        cache, attention, out);
  }
  return out;
}

}  // namespace shoal::ops
