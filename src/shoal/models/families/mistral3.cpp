#include "shoal/models/family.h"
#include "shoal/models/wrapper.h"

shoal::nn::ModelConfig shoal::models::families::mistral3(nn::Fields& config) {
  return read_wrapper(config, {.text_types = {"mistral", "ministral3"}, .tied_by_default = true});
}
