// Describes each optimizer: its settings, its state and its update. The arithmetic is in
// backend/kernels/common/formulas.h. The config, the flags, Python and the step all read optimizer_types().
#pragma once

#include <cmath>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shoal/backend/kernels/common/formulas.h"
#include "shoal/core/json.h"
#include "shoal/io/config/sourced.h"

namespace shoal::config {

// Adam adds the decay to the gradient; AdamW applies it to the weight.
enum class OptimizerKind { AdamW, Adam, Lion, Adagrad, Sgd, Lamb, Muon };

enum class NewtonSchulz { Gram, Standard };

// The names of NewtonSchulz's values in configs and checkpoints.
inline const std::vector<std::string> kNewtonSchulzNames = {"gram", "standard"};

inline const std::string& name_of(NewtonSchulz method) {
  return kNewtonSchulzNames[static_cast<size_t>(method)];
}

// The defaults are transformers'. With Muon, lr, the betas and eps apply to the parameters that use AdamW.
struct OptimizerSettings {
  OptimizerKind kind = OptimizerKind::AdamW;
  double lr = 5e-5;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decay_spares_vectors = false;  // Skips biases and norms, as transformers' --weight-decay does.
  bool bias_correction = true;

  double momentum = 0;  // SGD and Muon.
  double dampening = 0;
  bool nesterov = false;

  double min_coeff = 0.01;  // Lamb's bounds on its trust ratio.
  double max_coeff = 10;
  bool eps_inside_sqrt = false;

  double muon_lr = 0.02;
  NewtonSchulz ns_method = NewtonSchulz::Gram;
  bool per_head_muon = false;
};

// A step that needs the whole tensor, between computing the update's direction and applying it.
enum class Shaping {
  None,           // The element-wise formula updates the weight directly.
  Orthogonalize,  // Muon.
  TrustRatio,     // LAMB.
};

// The kernel arguments that update one parameter at one step.
struct Update {
  kernels::Formula formula;
  Shaping shaping = Shaping::None;
  kernels::Descend descent{};  // Applies the direction after that whole-tensor step.
};

// In these, `now` has the step's learning rates and betas and the parameter's decay. `step` starts at 1.
namespace updates {

// Coefficients are computed in double and rounded to float once.
inline float single(double value) { return static_cast<float>(value); }

inline kernels::Average average(double beta) { return {single(beta), single(1 - beta)}; }

inline kernels::Descend descent(double rate, double decay) {
  return {single(rate), single(1 - rate * decay)};
}

inline double correction(const OptimizerSettings& now, double beta, int64_t step) {
  return now.bias_correction ? 1 - std::pow(beta, step) : 1;
}

template <bool kDecoupled>
Update adam(const OptimizerSettings& now, int64_t step) {
  return {kernels::Adam{.first = average(now.beta1),
                        .second = average(now.beta2),
                        .rate = single(now.lr / correction(now, now.beta1, step)),
                        .root_factor = single(1 / std::sqrt(correction(now, now.beta2, step))),
                        .epsilon = single(now.eps),
                        .coupled_decay = single(kDecoupled ? 0 : now.weight_decay),
                        .shrink = single(kDecoupled ? 1 - now.lr * now.weight_decay : 1)}};
}

inline Update lion(const OptimizerSettings& now, int64_t /*step*/) {
  return {kernels::Lion{.blend = average(now.beta1),
                        .momentum = average(now.beta2),
                        .rate = single(now.lr),
                        .shrink = single(1 - now.lr * now.weight_decay)}};
}

inline Update adagrad(const OptimizerSettings& now, int64_t /*step*/) {
  return {kernels::Adagrad{
      .rate = single(now.lr), .epsilon = single(now.eps), .coupled_decay = single(now.weight_decay)}};
}

inline Update sgd(const OptimizerSettings& now, int64_t step) {
  if (now.momentum == 0) return {descent(now.lr, now.weight_decay)};
  // As in PyTorch, the first gradient is not dampened.
  return {kernels::MomentumSgd{.momentum = {single(now.momentum), single(step == 1 ? 1 : 1 - now.dampening)},
                               .momentum_rate = single(now.lr * (now.nesterov ? now.momentum : 1)),
                               .gradient_rate = single(now.nesterov ? now.lr : 0),
                               .coupled_decay = single(now.weight_decay)}};
}

inline Update lamb(const OptimizerSettings& now, int64_t step) {
  const double rate = now.lr * std::sqrt(correction(now, now.beta2, step)) / correction(now, now.beta1, step);
  return {kernels::LambDirection{.first = average(now.beta1),
                                 .second = average(now.beta2),
                                 .inner_epsilon = single(now.eps_inside_sqrt ? now.eps : 0),
                                 .outer_epsilon = single(now.eps_inside_sqrt ? 0 : now.eps),
                                 .decay = single(now.weight_decay)},
          Shaping::TrustRatio, descent(rate, 0)};
}

inline Update muon(const OptimizerSettings& now, int64_t /*step*/) {
  return {kernels::MuonDirection{average(now.momentum)}, Shaping::Orthogonalize,
          descent(now.muon_lr, now.weight_decay)};
}

}  // namespace updates

// An optimizer-specific key of optimizer.params, or of a parameter group in Python.
struct OptimizerKey {
  std::string name;
  std::variant<double OptimizerSettings::*, bool OptimizerSettings::*> setting;
  Range range;
};

struct OptimizerType {
  std::string name;                 // As configs and checkpoints spell it.
  OptimizerSettings defaults;       // DeepSpeed's, for the keys that an optimizer section leaves out.
  std::vector<std::string> states;  // PyTorch's names. A formula that needs fewer uses the first ones.
  Update (*update)(const OptimizerSettings& now, int64_t step);

  // The settings that it reads besides lr and weight_decay.
  bool has_betas = false;
  bool has_eps = false;
  std::vector<OptimizerKey> keys;
  void (*check)(const OptimizerSettings&) = nullptr;  // Validates combinations of keys.
};

// In the order of OptimizerKind.
inline std::vector<OptimizerType> list_optimizer_types() {
  using Settings = OptimizerSettings;
  const OptimizerKey bias_correction{"bias_correction", &Settings::bias_correction};
  const auto adam = [&](const char* name, auto update) {
    return OptimizerType{.name = name,
                         .defaults = {.lr = 1e-3},
                         .states = {"exp_avg", "exp_avg_sq"},
                         .update = update,
                         .has_betas = true,
                         .has_eps = true,
                         .keys = {bias_correction}};
  };
  const auto check_sgd = [](const Settings& given) {
    require(!given.nesterov || (given.momentum > 0 && given.dampening == 0),
            "optimizer.params.nesterov needs a momentum above 0 and no dampening");
  };
  const auto check_lamb = [](const Settings& given) {
    require(given.min_coeff <= given.max_coeff, "optimizer.params.min_coeff is ", given.min_coeff,
            ", but must not exceed max_coeff, which is ", given.max_coeff);
  };
  return {
      adam("AdamW", updates::adam<true>),
      adam("Adam", updates::adam<false>),
      {.name = "Lion",
       .defaults = {.lr = 1e-3},
       .states = {"exp_avg"},
       .update = updates::lion,
       .has_betas = true},
      {.name = "Adagrad",
       .defaults = {.lr = 1e-2, .eps = 1e-10},
       .states = {"sum"},
       .update = updates::adagrad,
       .has_eps = true},
      {.name = "SGD",
       .defaults = {.lr = 1e-3},
       .states = {"momentum_buffer"},
       .update = updates::sgd,
       .keys = {{"momentum", &Settings::momentum, kFraction},
                {"dampening", &Settings::dampening, kFraction},
                {"nesterov", &Settings::nesterov}},
       .check = check_sgd},
      {.name = "Lamb",
       .defaults = {.lr = 1e-3},
       .states = {"exp_avg", "exp_avg_sq"},
       .update = updates::lamb,
       .has_betas = true,
       .has_eps = true,
       .keys = {bias_correction,
                {"min_coeff", &Settings::min_coeff},
                {"max_coeff", &Settings::max_coeff},
                {"eps_inside_sqrt", &Settings::eps_inside_sqrt}},
       .check = check_lamb},
      {.name = "Muon",
       .defaults = {.lr = 3e-4, .beta2 = 0.95, .eps = 1e-10, .momentum = 0.95},
       .states = {"momentum_buffer"},
       .update = updates::muon,
       .has_betas = true,
       .has_eps = true,
       .keys = {bias_correction,
                {"momentum", &Settings::momentum, kBelowOne},
                {"per_head_muon", &Settings::per_head_muon}}},
  };
}

// That list, made once.
const std::vector<OptimizerType>& optimizer_types();

const OptimizerType& type_of(OptimizerKind kind);
const std::string& name_of(OptimizerKind kind);
std::vector<std::string> optimizer_names();

// The values of the optimizer-specific keys, by name.
Json values_of_keys(const OptimizerSettings& settings);

}  // namespace shoal::config
