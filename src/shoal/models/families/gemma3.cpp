#include "shoal/models/family.h"
#include "shoal/models/wrapper.h"

shoal::nn::ModelConfig shoal::models::families::gemma3(nn::Fields& config) {
  nn::ModelConfig model = read_wrapper(config, {.text_types = {"gemma3_text"}, .tied_by_default = true});
  model.logit_softcap = 0;  // transformers' multimodal class does not apply "final_logit_softcapping".
  return model;
}
