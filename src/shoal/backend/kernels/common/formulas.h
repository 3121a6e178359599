// The elementwise update rules of all optimizers, shared by all devices. The first half of this file declares
// each rule's coefficients. The second half holds the arithmetic and is included separately.
#ifndef SHOAL_KERNELS_COMMON_FORMULAS_H
#define SHOAL_KERNELS_COMMON_FORMULAS_H

#include <variant>

#include "shoal/backend/kernels/common/portable.h"

namespace shoal::kernels {

// A formula holds the coefficients for one parameter at one step. kStates is the number of optimizer states
// per weight. Most formulas update the weight. Those with kYieldsDirection overwrite the gradient with an
// update direction instead, because LAMB and Muon must process the whole tensor before Descend applies it.

// An exponential moving average. Both weights are stored because 1 - 0.999f is off by 1e-5.
struct Average {
  float old_share;
  float new_share;
};

struct Adam {
  static constexpr int kStates = 2;
  static constexpr bool kYieldsDirection = false;
  Average first, second;
  float rate;         // Includes the first moment's bias correction.
  float root_factor;  // The second moment's bias correction.
  float epsilon;
  float coupled_decay;  // L2 weight decay, which is added to the gradient.
  float shrink;         // Decoupled weight decay, as 1 - learning rate x decay.
};

struct Lion {
  static constexpr int kStates = 1;
  static constexpr bool kYieldsDirection = false;
  Average blend, momentum;
  float rate;
  float shrink;
};

struct Adagrad {
  static constexpr int kStates = 1;
  static constexpr bool kYieldsDirection = false;
  float rate;
  float epsilon;
  float coupled_decay;
};

struct MomentumSgd {
  static constexpr int kStates = 1;
  static constexpr bool kYieldsDirection = false;
  Average momentum;
  float momentum_rate;
  float gradient_rate;  // Nonzero for Nesterov's form.
  float coupled_decay;
};

struct Descend {
  static constexpr int kStates = 0;
  static constexpr bool kYieldsDirection = false;
  float rate;
  float shrink;
};

struct MuonDirection {
  static constexpr int kStates = 1;
  static constexpr bool kYieldsDirection = true;
  Average momentum;
};

struct LambDirection {
  static constexpr int kStates = 2;
  static constexpr bool kYieldsDirection = true;
  Average first, second;
  float inner_epsilon;
  float outer_epsilon;
  float decay;
};

using Formula = std::variant<Adam, Lion, Adagrad, MomentumSgd, Descend, MuonDirection, LambDirection>;

inline constexpr int kMaxStates = 2;

}  // namespace shoal::kernels

#endif

// The arithmetic is written once for any value type V: a SIMD vector, a tensor or a float. SIMD code must be
// compiled once per instruction set, so to get it, define SHOAL_WANTS_ARITHMETIC and include this file again,
// in a namespace where V has arithmetic with V and float, root(V) and sign(V).
#ifdef SHOAL_WANTS_ARITHMETIC
#undef SHOAL_WANTS_ARITHMETIC

template <typename V>
SHOAL_DEVICE V mix(const kernels::Average& average, const V& old_value, const V& new_value) {
  return old_value * average.old_share + new_value * average.new_share;
}

template <typename V>
SHOAL_DEVICE void evaluate(const kernels::Adam& adam, V& weight, V& gradient, V* state) {
  gradient = gradient + weight * adam.coupled_decay;
  state[0] = mix(adam.first, state[0], gradient);
  state[1] = mix(adam.second, state[1], gradient * gradient);
  weight = weight * adam.shrink - state[0] * adam.rate / (root(state[1]) * adam.root_factor + adam.epsilon);
}

template <typename V>
SHOAL_DEVICE void evaluate(const kernels::Lion& lion, V& weight, V& gradient, V* state) {
  weight = weight * lion.shrink - sign(mix(lion.blend, state[0], gradient)) * lion.rate;
  state[0] = mix(lion.momentum, state[0], gradient);
}

template <typename V>
SHOAL_DEVICE void evaluate(const kernels::Adagrad& adagrad, V& weight, V& gradient, V* state) {
  gradient = gradient + weight * adagrad.coupled_decay;
  state[0] = state[0] + gradient * gradient;
  weight = weight - gradient * adagrad.rate / (root(state[0]) + adagrad.epsilon);
}

template <typename V>
SHOAL_DEVICE void evaluate(const kernels::MomentumSgd& sgd, V& weight, V& gradient, V* state) {
  gradient = gradient + weight * sgd.coupled_decay;
  state[0] = mix(sgd.momentum, state[0], gradient);
  weight = weight - (state[0] * sgd.momentum_rate + gradient * sgd.gradient_rate);
}

template <typename V>
SHOAL_DEVICE void evaluate(const kernels::Descend& descend, V& weight, V& gradient, V* /*state*/) {
  weight = weight * descend.shrink - gradient * descend.rate;
}

template <typename V>
SHOAL_DEVICE void evaluate(const kernels::MuonDirection& muon, V& /*weight*/, V& gradient, V* state) {
  state[0] = mix(muon.momentum, state[0], gradient);
  gradient = mix(muon.momentum, state[0], gradient);
}

template <typename V>
SHOAL_DEVICE void evaluate(const kernels::LambDirection& lamb, V& weight, V& gradient, V* state) {
  state[0] = mix(lamb.first, state[0], gradient);
  state[1] = mix(lamb.second, state[1], gradient * gradient);
  gradient = state[0] / (root(state[1] + lamb.inner_epsilon) + lamb.outer_epsilon) + weight * lamb.decay;
}

#endif
