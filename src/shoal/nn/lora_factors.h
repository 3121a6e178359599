#pragma once

#include <functional>
#include <span>
#include <vector>

#include "shoal/backend/ops/expert_groups.h"
#include "shoal/nn/tensor_group.h"

// The tensors that an adapter adds to a weight, and their arithmetic in training.
namespace shoal::nn {

// LoRA's tensors for one stored weight, whose matrix W [outputs, inputs] becomes W + scale * up down. An
// embedding counts as the output head that it could be tied to, so its outputs are the token ids. Under
// tensor parallelism, each tensor is cut along the dimension that it shares with the cut one of the weight.
struct LoraFactors {
  ops::Parameter* down;  // [rank, inputs]. An embedding's two factors are stored transposed.
  ops::Parameter* up;    // [outputs, rank]
  double scale;
  ops::Parameter* bias = nullptr;       // [outputs] with "lora_bias". It is scaled too.
  ops::Parameter* magnitude = nullptr;  // With DoRA: [outputs], or [inputs] for an embedding.

  // The factors of all of a layer's experts may be one pair, [experts * rank, inputs] and [outputs, rank *
  // experts]. The weight may then be only a part of their stack, which begins at this expert and output.
  int64_t experts = 1;
  int64_t first_expert = 0;
  int64_t first_output = 0;

  bool of_embedding() const { return up->spec().transposed; }

  // Where the ranks' results are summed, only the first may add the bias.
  bool adds_bias() const { return !down->spec().split.cuts() || down->spec().split.rank == 0; }

  // These view values of the stored factors as [experts, rank, inputs] and [experts, outputs, rank].
  at::Tensor stacked_down(const at::Tensor& values) const;
  at::Tensor stacked_up(const at::Tensor& values, int64_t outputs) const;

  // DoRA's norms of the updated `weight`, whose stored rows `read_rows` returns, from the factors' present
  // values. Undefined without DoRA. Collective.
  at::Tensor norms(const layout::TensorSpec& weight,
                   const std::function<at::Tensor(layout::Range)>& read_rows, const TensorGroup& group) const;

  // Returns the adapted form of `base`, which is multiply(x) for some x. `input` is x after any dropout.
  // With DoRA, `base` must not include a bias.
  at::Tensor apply(const std::function<at::Tensor(const at::Tensor&)>& multiply, const at::Tensor& base,
                   const at::Tensor& input, bool has_dropout, const at::Tensor& norms) const;

  // The same for `base`, the rows of an embedding that `ids` name. The padding id, or -1, gets no gradient.
  at::Tensor apply_to_rows(const at::Tensor& base, const at::Tensor& ids, int64_t padding_id,
                           const at::Tensor& norms) const;
};

// The fp32 update of a product with experts. x is as ExpertGroups::spread returns it, and `factors` has an
// entry for each of the experts' parameters, which is null for one that is not adapted.
at::Tensor expert_updates(const ops::ExpertGroups& groups, const at::Tensor& x,
                          std::span<const LoraFactors* const> factors, int64_t outputs);

// Trained rows that replace some rows of an embedding or head. Every tensor-parallel rank holds them all.
struct TokenRows {
  std::vector<int64_t> ids;
  ops::Parameter* rows;  // [ids, width]

  // `base` holds the table's own rows for `tokens`. The padding id, or -1, gets no gradient.
  at::Tensor replace_rows(const at::Tensor& base, const at::Tensor& tokens, int64_t padding_id) const;

  // `logits` are fp32 x times the table's rows from `first_id` on.
  at::Tensor replace_logits(const at::Tensor& logits, const at::Tensor& x, int64_t first_id) const;
};

// An update in the orientation in which its weight is stored: the stored rows gain left right.
struct StoredUpdate {
  // Takes fp32 [rank, inputs] and [outputs, rank], with the scale already applied.
  StoredUpdate(const layout::TensorSpec& weight, const LoraFactors& factors, const at::Tensor& down,
               const at::Tensor& up);

  // Adds it to fp32 `values`, which are the matrix's rows from `first_row` on.
  void add_to(const at::Tensor& values, int64_t first_row) const;

  // The norms by which DoRA divides, for this rank's shard of the weight, which `read_rows` reads. It is
  // collective if the weight is cut.
  at::Tensor norms(const layout::TensorSpec& weight,
                   const std::function<at::Tensor(layout::Range)>& read_rows, const TensorGroup& group) const;

  at::Tensor left, right;
  bool scales_columns;  // DoRA has a magnitude for each stored column, rather than for each row.
};

}  // namespace shoal::nn
