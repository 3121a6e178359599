#pragma once

#include "shoal/inference/options.h"

namespace shoal::inference {

// DeepSpeed-MII's generation parameters.
struct MiiParameters {
  GenerationOptions options;  // Checked, and with MII's defaults for sampling.
  bool return_full_text;
  bool stream;
  bool skip_special_tokens;
};

// As in MII, a key that is not a parameter is an InputError. Shoal adds `seed` and `skip_special_tokens`.
MiiParameters read_mii_parameters(const Json& object, const std::string& source);

}  // namespace shoal::inference
