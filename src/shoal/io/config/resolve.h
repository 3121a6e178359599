#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shoal/io/config/settings.h"

namespace shoal::config {

// The flags that overlap with a config file, as typed. Each is empty unless the user gave it.
struct TrainFlags {
  std::optional<fs::path> config;
  std::optional<std::string> config_text;  // Stands in for the file; `config` then names it in messages.
  std::optional<int> zero_stage;
  std::optional<int> tensor_parallel;
  std::optional<int64_t> micro_batch;
  std::optional<int64_t> grad_accum;
  std::optional<std::string> optimizer;
  std::optional<std::string> schedule;
  std::optional<double> warmup_ratio;
  std::optional<int64_t> warmup_steps;
  std::optional<double> weight_decay;
  std::optional<double> max_grad_norm;
  std::optional<std::string> dtype;
  std::optional<double> lr;
  bool strict = false;  // Makes warnings errors.
};

struct Resolved {
  TrainSettings settings;
  std::string description;  // Aligned lines of name, value and source, without a final newline.
};

// Reads the config file, if there is one, and fills what it leaves missing or "auto" from the flags and
// the defaults. Logs warnings and the keys that have no effect. A bad value, an unsupported feature or
// a flag that contradicts the file is an InputError. `ranks` includes the tensor-parallel ones.
Resolved resolve_settings(const TrainFlags& flags, int ranks);

}  // namespace shoal::config
