#include "shoal/model/export.h"

#include <map>

#include "shoal/accelerator/device.h"
#include "shoal/base/log.h"
#include "shoal/checkpoint/manifest.h"
#include "shoal/checkpoint/staging.h"
#include "shoal/checkpoint/tensor_file.h"
#include "shoal/hub/resolve.h"
#include "shoal/ops/matmul.h"

namespace shoal::model {
namespace {

using Specs = std::map<std::string, layout::TensorSpec>;

ModelOptions describe_source(const fs::path& source, const std::optional<std::string>& base) {
  if (!is_adapter(source)) {
    require(!base, "--base is for adapters, and ", source, " is not one; drop it");
    require(hub::has_weights(source), source,
            " has no weights; name a model, an adapter, or a checkpoints/step-N folder");
    return {.name = source};
  }
  const std::string name = base.value_or(read_adapter_config(source).base_model);
  require(!name.empty(), source, " does not name its base model; pass --base");
  return {.name = name, .adapter = source};
}

void write_merged(const Model& model, const Specs& specs, const hub::StoredTensor& stored,
                  checkpoint::TensorFileWriter& writer) {
  const layout::TensorSpec& spec = specs.at(stored.name);
  const std::string module = stored.name.substr(0, stored.name.rfind('.'));
  const bool adapted = spec.role == layout::Role::Matrix && specs.contains(module + kLoraUp);
  const auto factor = [&](const char* suffix) {
    const layout::TensorSpec& whole = specs.at(module + suffix);
    return model.read(whole, {0, whole.elements()}).view(whole.shape);
  };
  const at::Tensor up = adapted ? factor(kLoraUp) : at::Tensor();
  const at::Tensor down = adapted ? factor(kLoraDown) : at::Tensor();
  const int64_t width = spec.elements() / spec.shape[0];
  const int64_t chunk_rows = std::max<int64_t>(1, layout::kChunkElements / width);
  for (int64_t row = 0; row < spec.shape[0]; row += chunk_rows) {
    const int64_t rows = std::min(chunk_rows, spec.shape[0] - row);
    at::Tensor values = model.read(spec, {row * width, (row + rows) * width});
    if (adapted) {
      values = values.to(at::kFloat).view({rows, width});
      ops::matmul_into(values, up.narrow(0, row, rows), down,
                       {.accumulate = true, .scale = static_cast<float>(model.parameters().lora()->scale())});
    }
    writer.append(values, stored.dtype);
  }
}

void write_weights(const Model& model, const fs::path& folder, DType dtype, int64_t max_file_bytes) {
  Specs specs;
  std::vector<hub::StoredTensor> stored;
  for (const layout::TensorSpec& spec : model.parameters().specs()) {
    specs[spec.name] = spec;
    if (!is_lora_factor(spec.name)) stored.push_back({spec.name, spec.shape, dtype});
  }
  const std::vector<hub::PlannedFile> plan = hub::plan_weight_files(stored, max_file_bytes);
  for (const hub::PlannedFile& file : plan) {
    checkpoint::TensorFileWriter writer(folder, file);
    for (const hub::StoredTensor& tensor : file.tensors) write_merged(model, specs, tensor, writer);
    writer.finish();
  }
  checkpoint::write_index_if_sharded(folder, "model", plan);
}

// The hidden matrices are most of a model, and an adapter seldom holds them whole.
DType stored_dtype(const Model& model) {
  const std::vector<layout::TensorSpec> specs = model.parameters().specs();
  const auto matrix = std::find_if(specs.begin(), specs.end(), [](const layout::TensorSpec& spec) {
    return spec.role == layout::Role::Matrix;
  });
  return accelerator::dtype_of(model.read(*matrix, {0, 1}));
}

}  // namespace

void export_model(const ExportOptions& options) {
  const fs::path& destination = options.destination;
  require(options.overwrite || model_files(destination).empty(), destination,
          " already holds a model or a part of one; name another folder, or pass --overwrite");
  const auto world = comm::single_rank();
  const fs::path source = hub::resolve_model(options.source, hub::Needs::Weights);
  const std::optional<Json> state = checkpoint::verify_if_checkpoint(source, *world);
  const Model model(describe_source(source, options.base));
  if (is_adapter(source)) checkpoint::verify_if_checkpoint(model.folder(), *world);
  prepare_destination(destination, {source, model.folder()});
  const Descriptor lock = lock_folder(destination);
  const std::optional<DType> training_dtype =
      state ? dtype_named(state->at("settings").at("dtype").get<std::string>()) : std::nullopt;
  const DType dtype = options.dtype.value_or(training_dtype.value_or(stored_dtype(model)));

  checkpoint::Staging staging(destination, *world);
  write_weights(model, staging.path(), dtype, options.max_file_bytes);
  write_model_config(model.config(), staging.path(), dtype);
  write_companions(staging.path(), model.companions());
  for (const fs::path& file : model_files(destination)) fs::remove(file);
  staging.publish_files("config.json");
  log_info("Wrote the model in ", name_of(dtype), " to ", destination);
}

}  // namespace shoal::model
