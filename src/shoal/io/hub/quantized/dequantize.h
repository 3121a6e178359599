#pragma once

#include "shoal/core/json.h"
#include "shoal/io/hub/stored_tensor.h"

// Makes a quantized checkpoint look like the plain one. `config` is the model's config.json, and `source`
// names it in errors.
namespace shoal::hub {

// Throws an InputError that names the key if "quantization_config" asks for something that cannot be read.
void check_quantization(const Json& config, const std::string& source);

// Replaces the parts of each quantized matrix with the matrix itself, which is decoded whenever it is read.
// Returns the format's name, or nothing for a model that is not quantized.
std::optional<std::string> dequantize(TensorSources& tensors, const Json& config, const std::string& source);

}  // namespace shoal::hub
