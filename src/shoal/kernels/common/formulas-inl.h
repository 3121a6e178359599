// The arithmetic of formulas.h, written once for any value type V: a SIMD vector, a tensor or a float.
// It has no include guard, because SIMD code is compiled once per instruction set. Include it in a namespace
// where V has arithmetic with V and float, root(V) and sign(V).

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
