#include "shoal/models/family.h"
#include "shoal/models/wrapper.h"

shoal::nn::ModelConfig shoal::models::families::gemma4(nn::Fields& config) {
  return read_wrapper(config, {.text_types = {"gemma4_text"}, .tied_by_default = true});
}
