#pragma once

#include <variant>

#include "shoal/kernels/common/portable.h"

namespace shoal::kernels {

// The coefficients of each elementwise update, for one parameter at one step. formulas-inl.h has their
// arithmetic. kStates counts the values of state per weight. A formula either moves the weight or, when
// kYieldsDirection, replaces the gradient with a direction that needs the whole tensor before Descend applies
// it.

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
  float root_factor;  // The second moment's.
  float epsilon;
  float coupled_decay;  // Added to the gradient.
  float shrink;         // 1 - rate x decoupled decay.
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
