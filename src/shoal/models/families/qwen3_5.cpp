#include "shoal/models/family.h"
#include "shoal/models/wrapper.h"

shoal::nn::ModelConfig shoal::models::families::qwen3_5(nn::Fields& config) {
  return read_wrapper(config, {.text_types = {"qwen3_5_text"}});
}
