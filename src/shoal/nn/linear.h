#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/backend/ops/autograd.h"
#include "shoal/nn/dropout.h"
#include "shoal/nn/module.h"

namespace shoal::nn {

// One or more linear layers with a common input: a base Weight, plus the LoRA adapter that the context names
// for each row. It also runs the collectives that its tensor-parallel split needs.
class Linear {
 public:
  // One layer, as the model's files name it.
  struct Part {
    std::string module;
    int64_t outputs;
    int64_t heads = 1;
  };

  // What the parts have in common.
  struct Options {
    int64_t inputs;
    bool bias = false;
    bool transposed = false;  // The matrices are stored as [inputs, outputs].
    layout::Use use = layout::Use::Other;
    bool is_router = false;   // LoRA has rules of its own for routers.
    bool keeps_fp32 = false;  // The matrices stay in fp32 whatever the model's dtype.
    std::optional<AbsorbedWeight::HeadSizes> absorbed;  // If set, generation uses only absorbed().
  };

  Linear(ParameterTable& table, const std::vector<Part>& parts, const Options& options);

  // The input features that this rank must supply: all of them, unless the layer is row-parallel.
  layout::Range inputs() const { return inputs_; }

  // Returns one [tokens, outputs] tensor for each part. They may be views of one wider tensor. Without
  // `needs_values`, training builds their graph but may leave out the base weights' products.
  ops::Tensors operator()(const at::Tensor& x, const ForwardContext& context, bool needs_values = true) const;

  // activation(gate) * up, where gate and up are the two parts, or the halves of a single part.
  at::Tensor gated(const at::Tensor& x, ops::Activation activation, const ForwardContext& context) const;

  const AbsorbedWeight& absorbed() const { return weight_->absorbed(); }

  // Adds the parts to a tensor-parallel region, with one kind for each.
  void join(tensor_parallel::Region& region, const std::vector<tensor_parallel::LayerKind>& kinds) const;

  // Adds what LoRA saves for backward, and returns whether backward needs the input.
  bool describe(Description& description) const;

 private:
  const layout::Split& split(size_t part = 0) const { return weight_->spec(part).split; }

  size_t parts() const { return weight_->parts().size(); }

  // Whether the ranks' products are partial sums. The bias is then added after the all-reduce.
  bool is_row_parallel(size_t part = 0) const;

  at::Tensor training_product(size_t part, const at::Tensor& x, const ForwardContext& context,
                              bool needs_values) const;
  at::Tensor adapted_product(size_t part, const at::Tensor& x, const at::Tensor& base,
                             const ForwardContext& context) const;
  at::Tensor generation_product(const at::Tensor& x, const ForwardContext& context) const;
  at::Tensor combine_ranks(size_t part, const at::Tensor& output, const ForwardContext& context) const;

  const ParameterTable& table_;
  const Weight* weight_;
  const Vector* bias_ = nullptr;
  layout::Range inputs_;
};

// The parts for layers under `module` with these widths: one for each name, or a single fused part if there
// is only one name.
std::vector<Linear::Part> parts_named(const std::string& module, const std::vector<std::string>& names,
                                      const std::vector<int64_t>& widths);

// activation(gate) * up, where gate and up are two tensors, or the halves of one.
at::Tensor gate(const ops::Tensors& gate_up, ops::Activation activation);

}  // namespace shoal::nn
