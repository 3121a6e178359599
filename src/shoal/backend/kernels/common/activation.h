#pragma once

namespace shoal::kernels {

// Gelu is the exact form, with the error function, and GeluTanh is its approximation by a hyperbolic tangent.
enum class Activation { Silu, Gelu, GeluTanh, Relu, Sigmoid, Tanh };

// GeluTanh is x (1 + tanh u) / 2, which equals x sigmoid(2u), with 2u = x (kGeluLinear + kGeluCubic x^2).
inline constexpr float kGeluLinear = 1.595769122F;  // 2 sqrt(2 / pi)
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

inline constexpr float kNormalDensityAtZero = 0.398942280F;  // 1 / sqrt(2 pi)

}  // namespace shoal::kernels
