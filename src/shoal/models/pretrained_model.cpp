#include "shoal/models/pretrained_model.h"

#include "shoal/core/log.h"
#include "shoal/io/checkpoint/manifest.h"
#include "shoal/io/hub/resolve.h"
#include "shoal/models/provenance.h"

namespace shoal::models {
namespace {

// The config comes first, so that an unsupported model is refused before its weights are downloaded.
fs::path fetch_weights(const std::string& name) {
  if (!fs::is_directory(name)) {
    const fs::path folder = hub::resolve_model(name, hub::RequiredFiles::Metadata);
    if (fs::exists(folder / "config.json")) read_model_config(folder);
  }
  return hub::resolve_model(name, hub::RequiredFiles::Weights);
}

ModelOptions options_for(const fs::path& folder, const std::optional<std::string>& base,
                         const Parallelism& parallelism) {
  if (!nn::is_adapter(folder)) {
    require(!base, "--base is for adapters, and ", folder, " is not one; drop it");
    require(hub::has_weights(folder), folder,
            " has no weights; name a model, an adapter, or a checkpoints/step-N folder");
    return {.name = folder, .parallelism = parallelism};
  }
  const std::string name = base.value_or(nn::read_adapter_config(folder).base_model);
  require(!name.empty(), folder, " does not name its base model; pass --base");
  return {.name = name, .adapter = folder, .parallelism = parallelism};
}

DType own_dtype(const Model& model, const std::optional<Json>& checkpoint_state) {
  if (checkpoint_state) {
    if (const auto trained = dtype_named(checkpoint_state->at("settings").at("dtype").get<std::string>())) {
      return *trained;
    }
  }
  return model.stored_dtype();
}

fs::path fetch_adapter(const std::string& name) {
  const fs::path folder = hub::resolve_model(name, hub::RequiredFiles::Metadata);
  require(nn::is_adapter(folder), name, " has no ", nn::kAdapterConfig,
          "; --lora-modules takes LoRA adapters");
  return hub::resolve_model(name, hub::RequiredFiles::Weights);
}

std::string describe_holding(std::optional<Quantization> quantization) {
  return quantization ? concat("in ", name_of(*quantization)) : "unquantized";
}

}  // namespace

PretrainedModel::PretrainedModel(const Source& source, const std::shared_ptr<comm::Communicator>& ranks)
    : folder(fetch_weights(newest_weights(source.name, *ranks))),
      checkpoint_state(checkpoint::verify_if_checkpoint(folder, *ranks)),
      model(options_for(folder, source.base, {ranks})),
      dtype(source.dtype ? *source.dtype : own_dtype(model, checkpoint_state)),
      quantization(source.quantization.value_or(model.parameters().saved_quantization())) {
  if (nn::is_adapter(folder)) checkpoint::verify_if_checkpoint(model.folder(), *ranks);
  add_adapters(source, *ranks);
}

// The base is held as each adapter would hold it on its own, so the first adapter decides.
void PretrainedModel::add_adapters(const Source& source, comm::Communicator& ranks) {
  std::optional<fs::path> first = model.adapter_folder();
  for (const std::string& name : source.adapters) {
    const fs::path adapter = fetch_adapter(newest_weights(name, ranks));
    const std::optional<Json> state = checkpoint::verify_if_checkpoint(adapter, ranks);
    model.add_adapter(adapter);
    const Model& adapted = *model.other_adapters().back();
    const DType wanted_dtype = source.dtype ? *source.dtype : own_dtype(adapted, state);
    const auto wanted_quantization = source.quantization.value_or(adapted.parameters().saved_quantization());
    if (!first) {
      if (wanted_dtype != dtype) {
        log_info("The base is held in ", name_of(wanted_dtype), ", as it is for ", adapter,
                 "; --dtype changes that");
      }
      first = adapter;
      dtype = wanted_dtype;
      quantization = wanted_quantization;
    }
    require(wanted_dtype == dtype, *first, " runs in ", name_of(dtype), " and ", adapter, " in ",
            name_of(wanted_dtype), ", but they share one base; choose with --dtype");
    require(wanted_quantization == quantization, *first, " was trained with the base ",
            describe_holding(quantization), " and ", adapter, " with it ",
            describe_holding(wanted_quantization),
            ", but they share one; choose with --quantize int8, int4 or none");
  }
  model.require_common_base({dtype, quantization});
}

}  // namespace shoal::models
