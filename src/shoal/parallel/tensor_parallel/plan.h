#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/core/layout/tensor_spec.h"
#include "shoal/io/config/settings.h"

namespace shoal::tensor_parallel {

// What a model tells the planner about one of its matrices.
enum class LayerKind {
  Query,  // Its outputs divide evenly among the query heads.
  KeyOrValue,
  FusedQkv,
  Up,                 // An MLP's gate or up projection.
  FusedGateUp,        // The gate's rows, followed by the up projection's.
  InterleavedGateUp,  // The gate's rows alternate with the up projection's.
  Output,             // The last projection of an attention block or an MLP.
  Unknown,            // Any other matrix. Only a user's rule splits it.
  Embedding,
  Head,
  Replicated,  // Never split: norms, routers and position embeddings.
};

// The head counts of one attention block, which the shapes of its matrices do not reveal.
struct HeadLayout {
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  // A fused matrix holds, for each KV head, its query heads, K and V, rather than all Q, then K, then V.
  bool interleaved_qkv = false;
};

// One of the parts of a fused matrix.
struct HeadRows {
  LayerKind kind;  // Query if it has rows for each query head, and KeyOrValue for each KV head.
  int64_t width;   // The rows of one head.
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
    // The parts of a FusedQkv matrix, unless they are a query, a key and a value of head_dim rows each.
    std::vector<HeadRows> fused;
  };

  Axis axis = Axis::None;
  std::vector<Member> members;
  HeadLayout geometry;  // Used with Axis::Heads.
};

// Finds the regions of a model that cannot describe itself, such as a torch.nn.Module, from the customary
// names of its layers. A module's matrices form a block only if their shapes fit together.
std::vector<Region> guess_regions(std::span<const layout::TensorSpec> tensors, const HeadLayout& geometry);

struct PlanOptions {
  int ranks = 1;
  config::PartitionRules rules;
  std::string model_type;
  Json config;         // The model's config.json, for its base_model_tp_plan.
  bool quiet = false;  // Logs no warnings.
};

// How each layer of a model is split among the tensor-parallel ranks. It needs no weights.
//
// The Column and Row styles only appear together, across one Region. In attention, each rank then has whole
// heads: either some KV heads with all their query heads, or some query heads of one KV head. With any other
// style each rank has one range, and the ranges tile the axis in rank order. No rank's share is empty.
class Plan {
 public:
  // Splits nothing.
  Plan() = default;

  // `tensors` are unsplit, and named as in the model's files. An impossible split is an InputError.
  Plan(std::span<const layout::TensorSpec> tensors, std::span<const Region> regions,
       const PlanOptions& request);

  // Returns the spec of one rank's share, whose `heads` still counts those of the unsplit tensor. A bias or
  // LoRA factor follows its layer, and need not have been among the planned tensors.
  layout::TensorSpec apply(layout::TensorSpec whole, int rank) const;

  // Where the rules came from, as in "transformers' plan for llama". Empty on one rank.
  const std::string& source() const { return source_; }

  // The source, then a line for each kind of layer, without a final newline.
  std::string describe() const;

 private:
  int ranks_ = 1;
  std::string source_;
  // By module name. The shares are ranges of the inputs for the two row styles, and else of the outputs.
  std::map<std::string, layout::Split, std::less<>> layers_;
};

}  // namespace shoal::tensor_parallel
