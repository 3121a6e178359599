#pragma once

#include <optional>
#include <string>

#include "shoal/nn/module.h"

namespace shoal::nn {

struct NormSpec {
  enum class Kind { RmsNorm, LayerNorm };

  Kind kind = Kind::RmsNorm;
  float epsilon = 0;
  std::string name;
  bool zero_centered = false;  // An RMSNorm that scales by 1 + weight, and so starts from weights of 0.
  bool has_weight = true;      // Only an RMSNorm may lack it, and then needs no name.
  bool has_bias = true;        // Only LayerNorm can have one.
  bool keeps_fp32 = false;     // The weight stays in fp32 whatever the model's dtype.

  NormSpec named(std::string other) const {
    NormSpec copy = *this;
    copy.name = std::move(other);
    return copy;
  }
};

// Normalizes every `width` consecutive features of a token: all of them, or each attention head. It computes
// in fp32 and rounds once.
class Norm {
 public:
  Norm(ParameterTable& table, const std::string& prefix, const NormSpec& spec, int64_t width);

  // Empty without a spec.
  static std::optional<Norm> build(ParameterTable& table, const std::string& prefix,
                                   const std::optional<NormSpec>& spec, int64_t width);

  at::Tensor operator()(const at::Tensor& x, const ForwardContext& context) const;

  // RMSNorm over features that the tensor-parallel ranks divide, of which x holds those in `own`. If several
  // ranks hold the same features, `counts` is true on exactly one of them.
  at::Tensor across_ranks(const at::Tensor& x, layout::Range own, bool counts,
                          const ForwardContext& context) const;

  // For `features` values of each token. `output_is_needed` says whether the next operation's backward reads
  // them.
  void describe(Description& description, double features, bool output_is_needed) const;

 private:
  bool is_layer_norm() const { return spec_.kind == NormSpec::Kind::LayerNorm; }

  const TensorGroup& group_;
  NormSpec spec_;
  int64_t width_;
  const Vector* weight_ = nullptr;
  const Vector* bias_ = nullptr;
};

}  // namespace shoal::nn
