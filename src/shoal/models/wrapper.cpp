#include "shoal/models/wrapper.h"

#include "shoal/core/strings.h"
#include "shoal/models/metadata.h"
#include "shoal/models/spelling.h"

namespace shoal::models::families {

nn::ModelConfig read_wrapper(const nn::Fields& config, const Wrapper& wrapper) {
  nn::Fields text(config.get<Json>("text_config"), concat(config.source(), ": \"text_config\""));
  text.set_defaults({{"model_type", wrapper.text_types.front()}});
  if (std::ranges::count(wrapper.text_types, text.get<std::string>("model_type")) == 0) {
    text.refuse("model_type", "this family takes only " + join(wrapper.text_types, " or "));
  }
  // Where only the inner config ties, the files have no head, and transformers' text-only class ties too.
  const bool tied_by_default = wrapper.tied_by_default || text.get("tie_word_embeddings", false);
  nn::ModelConfig model = read_family(text);
  model.json = config.json();
  model.model_type = config.get<std::string>("model_type");
  model.names.root = kWrappedRoot;
  model.storage.is_wrapped = true;
  model.tied = config.get("tie_word_embeddings", tied_by_default);
  return model;
}

}  // namespace shoal::models::families
