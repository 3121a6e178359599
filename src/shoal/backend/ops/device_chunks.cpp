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
}

const DeviceChunks::Prompts& DeviceChunks::prompts_for(const PagedAttention& attention) const {
  if (const auto found = prompts_.find(attention.window); found != prompts_.end()) return found->second;
  std::vector<int64_t> query_offsets = {0}, key_offsets = {0}, blocks, slots;
  for (const PagedChunk& chunk : attention.chunks.subspan(decodes_)) {
    for (int64_t position = attention.first_seen(chunk); position < chunk.cached + chunk.count; ++position) {
      blocks.push_back(chunk.blocks[position / kBlockTokens]);
      slots.push_back(position % kBlockTokens);
    }
    query_offsets.push_back(query_offsets.back() + chunk.count);
    key_offsets.push_back(std::ssize(blocks));
  }
  Prompts prompts{RaggedOffsets(query_offsets), RaggedOffsets(key_offsets), accelerator::upload(blocks),
                  accelerator::upload(slots)};
  return prompts_.emplace(attention.window, std::move(prompts)).first->second;
}

void DeviceChunks::attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                          KvCache& cache, const PagedAttention& attention, const at::Tensor& out) const {
  const kernels::GpuKernelSet& gpu = *accelerator::gpu_kernels();
  const kernels::KvLayer layer = cache.layer(attention.layer);
  const kernels::TokenPlaces places{positions_.data_ptr<int32_t>(), table_starts_.data_ptr<int32_t>(),
                                    tables_.data_ptr<int32_t>()};
  if (keys.defined()) gpu.store_in_cache(matrix_of(keys), matrix_of(values), layer, places);

  const bool is_ordinary =
      !attention.key_bias.defined() && attention.softcap == 0 && !attention.sinks.defined();
  const bool flashes =
      decodes_ < queries.size(0) && is_ordinary && has_flash_attention(cache.storage(), layer.head_dim);
  const int64_t own = flashes ? decodes_ : queries.size(0);
  gpu.attend_cached({.queries = matrix_of(queries.narrow(0, 0, own)),
                     .cache = layer,
                     .places = places,
                     .longest = longest_,
                     .window = attention.window.value_or(longest_),
                     .scale = attention.scale,
                     .key_bias = matrix_or_empty(attention.key_bias),
                     .softcap = attention.softcap,
                     .sinks = floats_or_null(attention.sinks)},
                    matrix_of(out.narrow(0, 0, own)));
  if (flashes) out.slice(0, own).copy_(attend_prompts(queries.slice(0, own), cache, attention));
}

at::Tensor DeviceChunks::attend_prompts(const at::Tensor& queries, const KvCache& cache,
                                        const PagedAttention& attention) const {
  const Prompts& prompts = prompts_for(attention);
  const auto gather = [&](const at::Tensor& cached) {
    return cached.index({prompts.blocks, prompts.slots}).contiguous();
  };
  const at::Tensor keys = gather(cache.keys(attention.layer));
  const at::Tensor heads = queries.to(keys.scalar_type()).contiguous().unflatten(1, {-1, keys.size(2)});
  return flash_attention(heads, keys, gather(cache.values(attention.layer)),
                         {prompts.queries, prompts.keys, attention.scale, attention.window})
      .flatten(1);
}

}  // namespace shoal::ops
