#include "shoal/models/family.h"

// transformers gives this model_type to a Mistral that has "layer_types", also when it saves one.
shoal::nn::ModelConfig shoal::models::families::ministral(nn::Fields& config) { return mistral(config); }
