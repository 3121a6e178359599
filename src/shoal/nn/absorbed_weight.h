#pragma once

#include <map>
#include <optional>

#include "shoal/backend/ops/batched_weight.h"
#include "shoal/nn/packing.h"

namespace shoal::nn {

// The packed form of the matrix that expands a latent c into each head's key K c and value V c. Generation
// never expands the cached latents. It absorbs K into the query, since q · K c = Kᵀq · c, and applies V once
// to the weighted sum of the latents.
class AbsorbedWeight {
 public:
  // The rows that each head has in the matrix: first its key's, then its value's.
  struct HeadSizes {
    int64_t key, value;
  };

  explicit AbsorbedWeight(HeadSizes sizes) : sizes_(sizes) {}

  // These take and return fp32 [tokens, heads, size], and each token uses its own adapter.
  at::Tensor absorb_keys(const at::Tensor& queries, const AdapterMap& adapters) const;
  at::Tensor expand_values(const at::Tensor& latents, const AdapterMap& adapters) const;

  // `spec` is this rank's shard of the matrix.
  void pack_base(const layout::TensorSpec& spec, const ops::WeightFormat& format, const Packing& packing);
  void pack_adapters(const layout::TensorSpec& spec, const Packing& packing);
  void drop_base() { base_.reset(); }
  void drop_adapters() { updates_.clear(); }

 private:
  // Each head's Kᵀ and V, or the same parts of an adapter's second factor.
  struct Heads {
    ops::BatchedWeight keys_transposed, values;
  };

  // An ops::LoraUpdate, which stays in fp32 and apart from the base. The keys' bias is dropped, because it
  // adds the same amount to all of a query's scores.
  struct Update {
    ops::PackedWeight down, down_transposed;
    Heads up;
    at::Tensor key_gains, value_gains, value_bias;  // [heads, size], or undefined.
  };

  Heads pack_heads(int64_t rows, int64_t inputs, const ops::WeightFormat& format,
                   const std::function<at::Tensor(layout::Range rows)>& read_rows) const;
  const Heads& base() const;
  const Update* update(AdapterId adapter) const;

  HeadSizes sizes_;
  std::optional<Heads> base_;
  std::map<AdapterId, Update> updates_;
};

}  // namespace shoal::nn
