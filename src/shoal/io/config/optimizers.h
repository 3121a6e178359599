// Describes each optimizer: its settings, its state and its update. The arithmetic is in
// backend/kernels/common/formulas.h. The config, the flags, Python and the step all read optimizer_types().
#pragma once

#include <string>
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
enum class Postprocess {
  None,           // The element-wise formula updates the weight directly.
  Orthogonalize,  // Muon.
  TrustRatio,     // LAMB.
};

// The kernel arguments that update one parameter at one step.
struct Update {
  kernels::Formula formula;
  Postprocess postprocess = Postprocess::None;
  kernels::Descend descent{};  // Applies the direction after that whole-tensor step.
};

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
  // `now` has the step's learning rates and betas, and the parameter's decay. `step` starts at 1.
  Update (*update)(const OptimizerSettings& now, int64_t step);

  // The settings that it reads besides lr and weight_decay.
  bool has_betas = false;
  bool has_eps = false;
  std::vector<OptimizerKey> keys;
  void (*check)(const OptimizerSettings&) = nullptr;  // Validates combinations of keys.
};

// In the order of OptimizerKind.
const std::vector<OptimizerType>& optimizer_types();

const OptimizerType& type_of(OptimizerKind kind);
const std::string& name_of(OptimizerKind kind);
std::vector<std::string> optimizer_names();

// The values of the optimizer-specific keys, by name.
Json values_of_keys(const OptimizerSettings& settings);

}  // namespace shoal::config
