#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shoal/core/layout/tensor_spec.h"

// What a model tells the tensor-parallel planner about its matrices.
namespace shoal::tensor_parallel {

enum class LayerKind {
  Query,  // Its outputs divide evenly among the query heads.
  KeyOrValue,
  FusedQkv,
  Up,           // An MLP's gate or up projection.
  FusedGateUp,  // The gate's rows, followed by the up projection's.
  Output,       // The last projection of an attention block or an MLP.
  Unknown,      // Any other matrix. Only a user's rule splits it.
  Embedding,
  Head,
  Replicated,  // Never split: norms, routers and position embeddings.
};

// The head counts of one attention block, which the shapes of its matrices do not reveal.
struct Geometry {
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  // A fused matrix holds, for each KV head, its query heads, K and V, rather than all Q, then K, then V.
  bool interleaved_qkv = false;
};

// Matrices that are split together, as in Megatron-LM: the first ones by their outputs and the last by its
// inputs, so that the activations between them stay split and the region costs one all-reduce.
struct Region {
  enum class Axis {
    None,  // The members do not form such a block, and each is split on its own.
    Heads,
    Features,
  };

  struct Member {
    std::string weight;  // The tensor's name.
    LayerKind kind;
    bool in_expert = false;  // Routed and shared experts are split whatever the user's rules say.
  };

  Axis axis = Axis::None;
  std::vector<Member> members;
  Geometry geometry;  // Used with Axis::Heads.
};

// Finds the regions of a model that cannot describe itself, such as a torch.nn.Module, from the customary
// names of its layers. A module's matrices form a block only if their shapes fit together.
std::vector<Region> guess_regions(std::span<const layout::TensorSpec> tensors, const Geometry& geometry);

}  // namespace shoal::tensor_parallel
