#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::config {

// Adam adds the decay to the gradient; AdamW applies it to the weight.
enum class OptimizerKind { AdamW, Adam, Lion, Adagrad, Sgd, Lamb, Muon };

struct OptimizerType {
  std::string_view name;  // As configs and checkpoints spell it.

  // Which of the common keys it reads.
  bool has_betas = true;
  bool has_eps = true;
  bool has_bias_correction = true;

  // DeepSpeed's defaults, for the keys that an optimizer section leaves out.
  double lr = 1e-3;
  double beta2 = 0.999;
  double eps = 1e-8;
  double momentum = 0;
};

// In the order of OptimizerKind.
inline constexpr auto kOptimizerTypes = std::to_array<OptimizerType>({
    {.name = "AdamW"},
    {.name = "Adam"},
    {.name = "Lion", .has_eps = false, .has_bias_correction = false},
    {.name = "Adagrad", .has_betas = false, .has_bias_correction = false, .lr = 1e-2, .eps = 1e-10},
    {.name = "SGD", .has_betas = false, .has_eps = false, .has_bias_correction = false},
    {.name = "Lamb"},
    {.name = "Muon", .lr = 3e-4, .beta2 = 0.95, .eps = 1e-10, .momentum = 0.95},
});

constexpr const OptimizerType& type_of(OptimizerKind kind) {
  return kOptimizerTypes[static_cast<size_t>(kind)];
}

inline std::string name_of(OptimizerKind kind) { return std::string(type_of(kind).name); }

inline std::vector<std::string> optimizer_names() {
  std::vector<std::string> names;
  names.reserve(kOptimizerTypes.size());
  for (const OptimizerType& type : kOptimizerTypes) names.emplace_back(type.name);
  return names;
}

}  // namespace shoal::config
