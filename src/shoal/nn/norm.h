#pragma once

#include <optional>
#include <string>

#include "shoal/nn/module.h"

namespace shoal::nn {

struct NormSpec {
  enum class Kind { RmsNorm, LayerNorm };  // LayerNorm has a bias.

  Kind kind = Kind::RmsNorm;
  float epsilon = 0;
  std::string name;
  bool zero_centered = false;  // An RMSNorm that scales by 1 + weight, and so starts from weights of 0.

  NormSpec named(std::string other) const {
    NormSpec copy = *this;
    copy.name = std::move(other);
    return copy;
  }
};

// Normalizes every `width` consecutive features of a token: all of them, or each attention head.
class Norm {
 public:
  Norm(ParameterTable& table, const std::string& prefix, const NormSpec& spec, int64_t width);

  // Empty without a spec.
  static std::optional<Norm> build(ParameterTable& table, const std::string& prefix,
                                   const std::optional<NormSpec>& spec, int64_t width);

  at::Tensor operator()(const at::Tensor& x, const ForwardContext& context) const;

  // For `features` values of each token. `output_is_needed` says whether the next operation's backward reads
  // them.
  void describe(Description& description, double features, bool output_is_needed) const;

 private:
  const Vector& weight_;
  const Vector* bias_;  // Null in RMSNorm.
  float epsilon_;
  bool zero_centered_;
};

}  // namespace shoal::nn
