#pragma once

#include "shoal/backend/kernels/common/portable.h"

namespace shoal::kernels {

// Gelu is the exact form, with the error function, and GeluTanh is its approximation by a hyperbolic tangent.
enum class Activation { Silu, Gelu, GeluTanh, Relu, Sigmoid, Tanh };

// A gated linear unit: activation(gate) * up. gpt-oss's clamped form is (u + 1) g sigmoid(alpha g) instead,
// where g is the gate clamped from above to `limit`, and u is up clamped to [-limit, limit].
struct Glu {
  // NOLINTNEXTLINE(google-explicit-constructor): any activation can gate.
  constexpr Glu(Activation of_gate = Activation::Silu) : activation(of_gate) {}
  constexpr Glu(float clamp_limit, float sigmoid_gain) : limit(clamp_limit), alpha(sigmoid_gain) {}

  SHOAL_HOST_DEVICE constexpr bool is_clamped() const { return limit > 0; }

  Activation activation = Activation::Silu;
  float limit = 0;
  float alpha = 1;
};

// GeluTanh is x (1 + tanh u) / 2, which equals x sigmoid(2u), with 2u = x (kGeluLinear + kGeluCubic x^2).
inline constexpr float kGeluLinear = 1.595769122F;  // 2 sqrt(2 / pi)
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

inline constexpr float kNormalDensityAtZero = 0.398942280F;  // 1 / sqrt(2 pi)

}  // namespace shoal::kernels
