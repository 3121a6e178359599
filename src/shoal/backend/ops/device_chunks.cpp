#include "shoal/backend/ops/device_chunks.h"

#include <algorithm>

#include "shoal/backend/ops/raw.h"

namespace shoal::ops {

using layout::kBlockTokens;
using layout::PagedChunk;

std::optional<DeviceChunks> DeviceChunks::if_useful(std::span<const PagedChunk> chunks) {
  if (accelerator::gpu_kernels() == nullptr) return std::nullopt;
  return DeviceChunks(chunks);
}

DeviceChunks::DeviceChunks(std::span<const PagedChunk> chunks) {
  std::vector<int32_t> positions, table_starts, tables;
  for (const PagedChunk& chunk : chunks) {
    for (int64_t i = 0; i < chunk.count; ++i) positions.push_back(static_cast<int32_t>(chunk.cached + i));
    table_starts.insert(table_starts.end(), chunk.count, static_cast<int32_t>(tables.size()));
    tables.insert(tables.end(), chunk.blocks.begin(), chunk.blocks.end());
    longest_ = std::max(longest_, chunk.cached + chunk.count);
  }
  positions_ = accelerator::upload(positions);
  table_starts_ = accelerator::upload(table_starts);
  tables_ = accelerator::upload(tables);
  while (decodes_ < std::ssize(chunks) && chunks[decodes_].count == 1) ++decodes_;
  if (decodes_ < std::ssize(chunks)) prompts_ = describe_prompts(chunks.subspan(decodes_));
}

DeviceChunks::Prompts DeviceChunks::describe_prompts(std::span<const PagedChunk> chunks) {
  std::vector<int64_t> query_offsets = {0}, key_offsets = {0}, blocks, slots;
  for (const PagedChunk& chunk : chunks) {
    for (int64_t position = 0; position < chunk.cached + chunk.count; ++position) {
      blocks.push_back(chunk.blocks[position / kBlockTokens]);
      slots.push_back(position % kBlockTokens);
    }
    query_offsets.push_back(query_offsets.back() + chunk.count);
    key_offsets.push_back(std::ssize(blocks));
  }
  return {RaggedOffsets(query_offsets), RaggedOffsets(key_offsets), accelerator::upload(blocks),
          accelerator::upload(slots)};
}

at::Tensor DeviceChunks::attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                                KvCache& cache, const PagedAttention& attention) const {
  const kernels::GpuKernelSet& gpu = *accelerator::gpu_kernels();
  const kernels::KvLayer layer = cache.layer(attention.layer);
  const kernels::TokenPlaces places{positions_.data_ptr<int32_t>(), table_starts_.data_ptr<int32_t>(),
                                    tables_.data_ptr<int32_t>()};
  gpu.store_in_cache(matrix_of(keys), matrix_of(values), layer, places);

  const bool has_bias = attention.key_bias.defined();
  const bool flashes =
      prompts_ && !has_bias && attention.softcap == 0 && has_flash_attention(cache.storage(), layer.head_dim);
  const int64_t own = flashes ? decodes_ : queries.size(0);
  at::Tensor out = at::empty(queries.sizes(), queries.options());
  gpu.attend_cached({.queries = matrix_of(queries.narrow(0, 0, own)),
                     .cache = layer,
                     .places = places,
                     .longest = longest_,
                     .window = attention.window.value_or(longest_),
                     .scale = attention.scale,
                     .key_bias = has_bias ? matrix_of(attention.key_bias) : kernels::Matrix(),
                     .softcap = attention.softcap},
                    matrix_of(out.narrow(0, 0, own)));
  if (flashes) out.slice(0, own).copy_(attend_prompts(queries.slice(0, own), cache, attention));
  return out;
}

at::Tensor DeviceChunks::attend_prompts(const at::Tensor& queries, const KvCache& cache,
                                        const PagedAttention& attention) const {
  const auto gather = [&](const at::Tensor& cached) {
    return cached.index({prompts_->blocks, prompts_->slots}).contiguous();
  };
  const at::Tensor keys = gather(cache.keys(attention.layer));
  const at::Tensor heads = queries.to(keys.scalar_type()).contiguous().unflatten(1, {-1, keys.size(2)});
  return flash_attention(heads, keys, gather(cache.values(attention.layer)),
                         {prompts_->queries, prompts_->keys, attention.scale, attention.window})
      .flatten(1);
}

}  // namespace shoal::ops
