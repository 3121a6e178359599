#include "shoal/backend/ops/paged_attention.h"

#include <limits>
#include <vector>

#include "shoal/backend/kernels/cpu/paged_attention.h"
#include "shoal/backend/kernels/gpu/head_dims.h"
#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/cache_memory.h"
#include "shoal/backend/ops/device_chunks.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

using layout::kBlockTokens;

int64_t head_dim_of(const KvCache& cache) { return cache.storage().size(4) / kBlockTokens; }

void check_chunks(const PagedAttention& attention, int64_t tokens, int64_t blocks) {
  for (const layout::PagedChunk& chunk : attention.chunks) {
    const int64_t end = chunk.cached + chunk.count;
    ensure(chunk.cached >= 0 && chunk.count > 0 && std::ssize(chunk.blocks) * kBlockTokens >= end,
           chunk.blocks.size(), " blocks cannot hold positions ", chunk.cached, " to ", end);
    for (const int32_t block : chunk.blocks) {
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
  const at::Tensor& storage = cache.storage();
  for (const at::Tensor* tensor : {&queries, &keys, &values, &attention.key_bias}) {
    ensure(!tensor->defined() || tensor->scalar_type() == at::kFloat, "paged attention takes fp32 tensors");
  }
  ensure(keys.size(1) == storage.size(2) * head_dim_of(cache) && values.sizes() == keys.sizes() &&
             queries.size(0) == keys.size(0) && queries.size(1) % keys.size(1) == 0,
         "queries ", queries.sizes(), " and keys ", keys.sizes(), " do not fit the cache");
  ensure(!attention.key_bias.defined() || attention.key_bias.size(0) * head_dim_of(cache) == queries.size(1),
         "the key bias needs a row for each query head");
  ensure(attention.layer >= 0 && attention.layer < storage.size(1), "the cache has no layer ",
         attention.layer);
  ensure(attention.window.value_or(1) > 0, "a window must hold a key");
  check_chunks(attention, queries.size(0), storage.size(0));
}

// Returns the cache block, and the slot within it, for each of the given positions of a sequence.
c10::List<std::optional<at::Tensor>> places_of(const layout::PagedChunk& chunk, const at::Tensor& positions) {
  const at::Tensor table = accelerator::upload(chunk.blocks).to(at::kLong);
  return {table.index_select(0, positions.floor_divide(kBlockTokens)), positions.remainder(kBlockTokens)};
}

// `queries` is [tokens, heads, head size], and the caches are [blocks, kBlockTokens, key heads, head size].
at::Tensor attend_chunk(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                        const layout::PagedChunk& chunk, const PagedAttention& attention) {
  const int64_t length = chunk.cached + chunk.count;
  const at::Tensor positions = at::arange(length, queries.options().dtype(at::kLong));
  const auto gather = [&](const at::Tensor& cached) {  // [heads, length, head size]
    const at::Tensor own = cached.index(places_of(chunk, positions)).to(at::kFloat);
    return own.repeat_interleave(queries.size(1) / own.size(1), 1).transpose(0, 1);
  };
  at::Tensor scores = at::bmm(queries.transpose(0, 1), gather(keys).transpose(1, 2)) * attention.scale;
  scores = soft_cap(scores, attention.softcap);
  if (attention.key_bias.defined()) scores += attention.key_bias.narrow(1, 0, length).unsqueeze(1);
  const at::Tensor age = positions.narrow(0, chunk.cached, chunk.count).unsqueeze(1) - positions;
  scores.masked_fill_(age.lt(0) | age.ge(attention.window.value_or(length)),
                      -std::numeric_limits<float>::infinity());
  return at::bmm(scores.softmax(-1), gather(values)).transpose(0, 1).flatten(1);
}

at::Tensor plain_paged(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                       KvCache& cache, const PagedAttention& attention) {
  const int64_t size = head_dim_of(cache);
  at::Tensor cached_keys = cache.keys(attention.layer);
  at::Tensor cached_values = cache.values(attention.layer);
  const auto heads = [&](const at::Tensor& all, int64_t first, const layout::PagedChunk& chunk) {
    return all.narrow(0, first, chunk.count).unflatten(1, {-1, size});
  };
  int64_t first = 0;
  for (const layout::PagedChunk& chunk : attention.chunks) {
    const auto places = places_of(
        chunk, at::arange(chunk.cached, chunk.cached + chunk.count, queries.options().dtype(at::kLong)));
    cached_keys.index_put_(places, heads(keys, first, chunk).to(cached_keys.scalar_type()));
    cached_values.index_put_(places, heads(values, first, chunk).to(cached_keys.scalar_type()));
    first += chunk.count;
  }
  at::Tensor out = at::empty(queries.sizes(), queries.options());
  first = 0;
  for (const layout::PagedChunk& chunk : attention.chunks) {
    out.narrow(0, first, chunk.count)
        .copy_(attend_chunk(heads(queries, first, chunk), cached_keys, cached_values, chunk, attention));
    first += chunk.count;
  }
  return out;
}

at::Tensor tuned_paged(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                       KvCache& cache, const PagedAttention& attention) {
  const at::Tensor bias =
      attention.key_bias.defined() ? with_contiguous_rows(attention.key_bias) : at::Tensor();
  at::Tensor out = at::empty(queries.sizes(), queries.options());
  kernels::attend_paged({.queries = matrix_of(queries),
                         .keys = matrix_of(keys),
                         .values = matrix_of(values),
                         .cache = cache.layer(attention.layer),
                         .chunks = attention.chunks,
                         .window = attention.window.value_or(std::numeric_limits<int64_t>::max()),
                         .scale = attention.scale,
                         .key_bias = bias.defined() ? matrix_of(bias) : kernels::Matrix(),
                         .softcap = attention.softcap},
                        matrix_of(out));
  return out;
}

}  // namespace

KvCache::KvCache(const KvShape& shape, int64_t blocks) {
  const std::vector<int64_t> sizes = {blocks, shape.layers, shape.num_kv_heads, 2,
                                      kBlockTokens * shape.head_dim};
  storage_ = reserve_cache_memory(sizes, shape.dtype);
}

kernels::KvLayer KvCache::layer(int64_t index) const {
  return {array_of(storage_) + index * storage_.stride(1), storage_.stride(0), storage_.size(2),
          head_dim_of(*this)};
}

at::Tensor KvCache::keys(int64_t layer) const {
  return storage_.select(1, layer).select(2, 0).unflatten(2, {-1, kBlockTokens}).permute({0, 3, 1, 2});
}

at::Tensor KvCache::values(int64_t layer) const {
  return storage_.select(1, layer).select(2, 1).unflatten(2, {kBlockTokens, -1}).transpose(1, 2);
}

at::Tensor paged_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                           KvCache& cache, const PagedAttention& attention) {
  check(queries, keys, values, cache, attention);
  if (attention.on_device != nullptr && kernels::gpu::takes_head_dim(head_dim_of(cache))) {
    return attention.on_device->attend(with_contiguous_rows(queries), with_contiguous_rows(keys),
                                       with_contiguous_rows(values), cache, attention);
  }
  return (accelerator::has_cpu_kernels(queries) ? tuned_paged : plain_paged)(
      with_contiguous_rows(queries), with_contiguous_rows(keys), with_contiguous_rows(values), cache,
      attention);
}

}  // namespace shoal::ops
