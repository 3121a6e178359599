#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shoal/backend/ops/expert_groups.h"
#include "shoal/nn/absorbed_weight.h"
#include "shoal/nn/adapter.h"
#include "shoal/nn/forward_context.h"
#include "shoal/nn/packing.h"

// The weights of layers, in the forms that training and generation read. The ParameterTable owns them and
// packs them all, so a module needs no packing code of its own.
namespace shoal::nn {

// The base weight of a linear layer, an embedding or a set of experts: one or more matrices with a common
// input, such as those of the queries, keys and values.
//
// The dense form is the parameters, whose memory ZeRO owns. The packed form is a separate copy, possibly
// quantized, with the matrices fused. Generation reads the packed form. Training reads the dense form, unless
// the weight is a frozen base that is only ever packed, as in QLoRA.
class Weight {
 public:
  // One of the matrices. For experts it is one parameter for each expert, or one 3-D parameter for all.
  using Part = std::vector<ops::Parameter*>;

  // With `packed_only`, the parameters are never bound. It gives the dtype of training's activations.
  // `adapter` is null without LoRA.
  Weight(std::vector<Part> parts, int64_t experts, std::optional<DType> packed_only, const Adapter* adapter);

  const std::vector<Part>& parts() const { return parts_; }
  ops::Parameter& parameter(size_t part = 0) const { return *parts_[part].front(); }
  const layout::TensorSpec& spec(size_t part = 0) const { return parameter(part).spec(); }
  const std::vector<int64_t>& widths() const { return widths_; }  // Each part's outputs on this rank.
  bool is_packed_only() const { return packed_only_.has_value(); }

  // The factors that the model's own adapter has for a part, or null. `matrix` chooses among its parameters.
  const LoraFactors* lora(size_t part = 0, size_t matrix = 0) const { return factors_[part][matrix]; }

  // DoRA's norms for a part that has factors; see LoraFactors::norms.
  at::Tensor lora_norms(size_t part, const TensorGroup& group) const;

  // Some stored_rows of a part that is one matrix, in fp32 and as the packed form holds them.
  at::Tensor packed_rows(size_t part, layout::Range rows) const;

  // The options with which training multiplies by this weight in that context.
  ops::ForwardOptions forward_options(const ForwardContext& context) const {
    return {context.rounds_as_generation, context.rounds_as_generation && was_paired_};
  }

  // Training's product of x [tokens, inputs] with one part, plus the bias unless it is null. It is
  // differentiable in x whichever form it reads.
  at::Tensor linear(const at::Tensor& x, size_t part, ops::Parameter* bias,
                    const ops::ForwardOptions& options) const;

  // The products with all the parts of experts, including the adapter's update, in training or generation.
  // The rows of x are sorted by expert, as ExpertGroups::spread returns them. In generation, `adapters` has
  // one for each of them.
  ops::Tensors grouped_linear(const ops::ExpertGroups& groups, const at::Tensor& x,
                              const ForwardContext& context, std::span<const AdapterId> adapters) const;

  // Looks up rows in training or generation. As in PyTorch, the padding id's row gets no gradient from the
  // lookup.
  at::Tensor rows(const at::Tensor& ids, const ForwardContext& context,
                  std::optional<int64_t> padding_id) const;

  // One packed matrix for each expert, or a single one. Throws if the weight is not packed.
  std::span<const ops::PackedWeight> packed() const;
  DType packed_dtype() const { return packed_dtype_; }  // The PackedFormat's, even for a quantized weight.

  // The packed updates for the rows of an input, leaving out rows whose adapter does not change this weight.
  std::vector<ops::PackedLora::Run> packed_loras(const AdapterMap& adapters, int64_t rows) const;

  // Whether that adapter, or any, has a packed update for one of the matrices.
  bool has_packed_lora(AdapterId adapter) const;
  bool has_packed_lora() const { return !loras_.empty(); }

  // Makes generation read an AbsorbedWeight in place of the packed matrix and its packed updates. The weight
  // must have a dense form.
  void absorb(AbsorbedWeight::HeadSizes sizes) { absorbed_.emplace(sizes); }
  const AbsorbedWeight& absorbed() const { return absorbed_.value(); }

  // pack_base does nothing if the base is packed already. drop_packed keeps a base that has no dense form.
  void pack_base(const Packing& packing);
  void pack_adapters(const Packing& packing);
  void drop_packed();

 private:
  layout::Range outputs_of(size_t part) const;
  const ops::PackedLora* packed_lora(AdapterId adapter, int64_t expert) const;  // Null if there is none.
  at::Tensor packed_product(int64_t expert, const at::Tensor& x, std::span<const AdapterId> adapters) const;
  at::Tensor grouped_base(const ops::ExpertGroups& groups, const at::Tensor& x, size_t part,
                          const ForwardContext& context) const;

  // The parameter that holds an expert's matrix, and the matrix's index in that parameter.
  std::pair<const layout::TensorSpec&, int64_t> locate(size_t part, int64_t expert) const;

  std::vector<Part> parts_;
  std::vector<std::vector<const LoraFactors*>> factors_;  // One for each parameter of `parts_`.
  int64_t experts_;
  std::optional<DType> packed_only_;
  std::vector<int64_t> widths_;
  std::vector<ops::PackedWeight> packed_;
  std::optional<AbsorbedWeight> absorbed_;
  DType packed_dtype_ = DType::Fp32;
  bool was_paired_ = false;  // Of the last packed form, which may have been dropped since.
  std::map<std::pair<AdapterId, int64_t>, ops::PackedLora> loras_;  // By adapter and expert.
};

// A small tensor of any shape, such as a norm's weight or a bias. Generation reads an fp32 copy, so that ZeRO
// stays free to release the original.
class Vector {
 public:
  // Several parts, such as the biases of fused matrices, are concatenated in the copy.
  // `packed_offset` is added to the copy in fp32, so that generation need not add it in every pass.
  explicit Vector(std::vector<ops::Parameter*> parts, float packed_offset = 0)
      : parts_(std::move(parts)), packed_offset_(packed_offset) {}

  // In training, the parameter of one part. In generation, the copy of all parts.
  ops::Parameter& get(const ForwardContext& context, size_t part = 0) const {
    return context.is_generation() ? packed() : parameter(part);
  }
  ops::Parameter& parameter(size_t part = 0) const { return *parts_[part]; }
  ops::Parameter& packed() const;  // Throws if it is not packed.

  void pack(const Packing& packing);
  void drop_packed() { packed_.reset(); }

 private:
  std::vector<ops::Parameter*> parts_;
  float packed_offset_;
  std::unique_ptr<ops::Parameter> packed_;
};

}  // namespace shoal::nn
