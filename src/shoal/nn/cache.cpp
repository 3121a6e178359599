#include "shoal/nn/cache.h"

namespace shoal::nn {

int64_t CacheSpec::bytes_per_token(DType dtype) const {
  int64_t bytes = 0;
  for (const auto& [layer, shape] : kv) {
    bytes += ops::KvShape{1, shape.num_kv_heads, shape.head_dim, dtype}.bytes_per_token();
  }
  return bytes;
}

Cache::Cache(const CacheSpec& spec, DType dtype, int64_t blocks) {
  std::map<CacheSpec::KeysAndValues, std::vector<int64_t>> layers_by_shape;
  for (const auto& [layer, shape] : spec.kv) layers_by_shape[shape].push_back(layer);
  for (const auto& [shape, layers] : layers_by_shape) {
    const ops::KvShape together{std::ssize(layers), shape.num_kv_heads, shape.head_dim, dtype};
    ops::KvCache& pages = kv_pages_.try_emplace(shape, together, blocks).first->second;
    for (int64_t i = 0; i < std::ssize(layers); ++i) kv_slots_.emplace(layers[i], KvSlot{pages, i});
  }
}

}  // namespace shoal::nn
