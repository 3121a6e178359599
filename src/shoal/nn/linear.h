#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/backend/ops/autograd.h"
#include "shoal/nn/noise.h"
#include "shoal/nn/packing.h"
#include "shoal/nn/parameter_table.h"

namespace shoal::nn {

// Linear layers that share an input. Adapters, packing and tensor splits stay behind it.
class Linear {
 public:
  struct Part {
    std::string module;
    int64_t outputs;
    int64_t heads = 1;
  };

  struct Form {
    int64_t inputs;
    bool bias = false;
    bool transposed = false;
    layout::Use use = layout::Use::Other;
    bool adaptable = true;  // Whether LoRA may target it.
  };

  Linear(ParameterTable& table, const std::vector<Part>& parts, const Form& form);

  // From now on it computes for generation, from one fused copy of its weights. Biases must be bound by then.
  void pack(const Packing& packing);

  // The inputs that this rank must supply: all, unless the layer before leaves its result cut.
  layout::Range inputs() const { return inputs_; }

  // One [tokens, outputs] tensor for each part, perhaps a view of a wider one.
  ops::Tensors operator()(const at::Tensor& x, const ForwardContext& context) const;

  // SiLU(gate) * up, of two parts or the halves of one.
  at::Tensor gated(const at::Tensor& x, const ForwardContext& context) const;

 private:
  struct Weights {
    ops::Parameter* weight;
    ops::Parameter* bias = nullptr;
    std::optional<LoraFactors> lora;

    const layout::Split& split() const { return weight->spec().split; }
    bool is_summed() const {
      return split().style == layout::Style::Row || split().style == layout::Style::SlicingRow;
    }
    ops::Parameter* early_bias() const { return is_summed() ? nullptr : bias; }  // Else it follows the sum.
  };

  at::Tensor multiply(const Weights& part, const at::Tensor& x, const ForwardContext& context) const;
  at::Tensor multiply_packed(const at::Tensor& x) const;
  at::Tensor make_whole(const Weights& part, const at::Tensor& output) const;

  const ParameterTable& table_;
  std::vector<Weights> parts_;
  std::vector<int64_t> widths_;  // Of each part's outputs on this rank.
  layout::Range inputs_;
  std::optional<ops::PackedWeight> packed_;
  at::Tensor packed_bias_;
  std::optional<PackedLora> packed_lora_;
};

// The parts for layers under `module` with these widths: one for each name, or one for all if there is one
// name.
std::vector<Linear::Part> parts_named(const std::string& module, const Siblings& names,
                                      const std::vector<int64_t>& widths);

// SiLU(gate) * up, of two tensors or the halves of one.
at::Tensor gate(const ops::Tensors& gate_up);

}  // namespace shoal::nn
