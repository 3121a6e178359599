#include "shoal/models/export.h"

#include <iomanip>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/log.h"
#include "shoal/io/checkpoint/disk_space.h"
#include "shoal/io/checkpoint/staging.h"
#include "shoal/io/checkpoint/tensor_file.h"
#include "shoal/io/hub/model_card.h"
#include "shoal/models/model_writer.h"
#include "shoal/models/pretrained_model.h"
#include "shoal/models/tower_merge.h"

namespace shoal::models {
namespace {

// Compares the error of rounding the merged weights to 16 bits with the adapter's change to those weights.
class RoundingCost {
 public:
  void add(const at::Tensor& base, const at::Tensor& merged) {
    if (!base.defined()) return;
    const at::Tensor exact = merged.to(at::kFloat);
    const auto distance = [&](const at::Tensor& other) {
      return (exact - other).square_().sum(at::kDouble).item<double>();
    };
    const double change = distance(base);
    if (change == 0) return;
    change_ += change;
    for (auto& [dtype, error] : errors_) error += distance(exact.to(accelerator::scalar_type(dtype)));
  }

  void log(DType written) const {
    if (change_ == 0) return;
    if (written != DType::Fp32) {
      return log_warning(
          "rounding to ", name_of(written), " made errors of ", percent(written),
          " of the adapter's change to the weights. Without --dtype, the export loses nothing");
    }
    log_info(
        "The adapter is merged in fp32, which keeps its whole effect. --dtype fp16 or bf16 halves the size, "
        "with rounding errors of ",
        percent(DType::Fp16), " or ", percent(DType::Bf16), " of the adapter's change to the weights");
  }

 private:
  std::string percent(DType dtype) const {
    return concat(std::fixed, std::setprecision(1), 100 * std::sqrt(errors_.at(dtype) / change_), "%");
  }

  // Sums of squares.
  double change_ = 0;
  std::map<DType, double> errors_ = {{DType::Fp16, 0}, {DType::Bf16, 0}};
};

std::vector<hub::StoredTensor> merged_tensors(const PretrainedModel& source, DType dtype) {
  const Model& model = source.model;
  const nn::ParameterTable& table = model.parameters();
  std::vector<hub::StoredTensor> stored;
  for (const layout::TensorSpec& spec : table.specs()) {
    if (!nn::is_lora_tensor(spec.name)) {
      stored.push_back({model.saved_name(spec.name), spec.shape, spec.keeps_fp32 ? DType::Fp32 : dtype});
    }
    if (!spec.name.ends_with(nn::kLoraBias)) continue;
    const std::string module = spec.name.substr(0, spec.name.rfind(nn::kLoraBias));
    require(table.find(module + ".bias") != nullptr, source.folder,
            " has \"lora_bias\", but the base model's ", module,
            " has no bias to merge that into; generate from the adapter itself");
  }
  const TowerMerge towers(model, source.folder);
  for (const std::string& name : model.copied_tensors()) {
    stored.push_back(model.base_files()->unquantized(name));
    if (towers.changes(name)) stored.back().dtype = dtype;
  }
  return stored;
}

// Works in chunks, so its memory does not grow with the model. With an adapter, it logs the error that
// rounding to 16 bits causes.
void write_merged_weights(const PretrainedModel& source, const fs::path& folder, DType dtype,
                          int64_t max_file_bytes, const hub::Metadata& metadata,
                          const std::function<void()>& throw_if_stopped) {
  const Model& model = source.model;
  const std::vector<hub::PlannedFile> plan =
      hub::plan_weight_files(merged_tensors(source, dtype), max_file_bytes);
  std::map<std::string, layout::TensorSpec> specs;  // By their names in the files.
  for (const layout::TensorSpec& spec : model.parameters().specs()) specs[model.saved_name(spec.name)] = spec;
  const nn::RowReader read_rows = model.rounding_reader(source.quantization);
  AdapterReader adapter(model.parameters(), read_rows);
  const TowerMerge towers(model, source.folder);
  RoundingCost cost;
  for (const hub::PlannedFile& file : plan) {
    checkpoint::TensorFileWriter writer(folder, file, metadata);
    for (const hub::StoredTensor& stored : file.tensors) {
      if (!specs.contains(stored.name)) {
        throw_if_stopped();
        if (towers.changes(stored.name)) {
          writer.append(towers.merged(stored.name), stored.dtype);
        } else {
          writer.copy(*model.base_files(), stored.name);
        }
        continue;
      }
      const layout::TensorSpec& spec = specs.at(stored.name);
      const bool is_replaced = model.parameters().in_adapter(spec.name);
      const bool is_changed = is_replaced || adapter.changes(spec);
      for (const layout::Range rows : nn::row_chunks(spec, {0, nn::stored_rows(spec)})) {
        throw_if_stopped();
        const at::Tensor values = adapter.merged_rows(spec, rows);
        writer.append(values, stored.dtype);
        if (is_changed)
          cost.add(is_replaced ? model.read_base_rows(spec, rows) : read_rows(spec, rows), values);
      }
    }
    writer.finish();
  }
  checkpoint::write_index_if_sharded(folder, "model", plan);
  cost.log(dtype);
}

// A card that Shoal wrote for the source carries over. Otherwise only the model's origin is known.
hub::ModelCard card_of_export(const PretrainedModel& source) {
  if (std::optional<hub::ModelCard> card = hub::ModelCard::read(source.folder)) return *card;
  const Model& model = source.model;
  const bool is_merged = model.parameters().lora().has_value();
  // A checkpoint of a whole model records the model that its run started from.
  const std::optional<BaseIdentity> start =
      is_merged ? std::nullopt : BaseIdentity::recorded_in(*model.base_files());
  if (start && start->weights == kRandomWeights) return {.body = "Trained with Shoal from random weights.\n"};
  const hub::BaseModel base(start ? start->name : model.folder().string());
  const char* origin = is_merged ? "Made with Shoal by merging a LoRA adapter into "
                                 : (start ? "Fine-tuned with Shoal from " : "Exported with Shoal from ");
  hub::ModelCard card{.body = concat(origin, base.markdown(), ".\n")};
  card.set_base(base);
  return card;
}

}  // namespace

void export_model(const ExportOptions& options, const std::function<void()>& throw_if_stopped) {
  const fs::path& folder = options.destination;
  const auto refuse_a_model = [&] {
    require(options.overwrite || model_files(folder).empty(), folder,
            " already holds a model or a part of one; name another folder, or pass --overwrite");
  };
  refuse_a_model();  // Before any download.
  const auto world = comm::single_rank();
  PretrainedModel source({options.source, options.base, options.dtype}, world);
  const Model& model = source.model;
  if (options.original_base) {
    require(source.quantization.has_value(),
            "--original-base is for an adapter that was trained with --quantize, and ", source.folder,
            " is not one; drop it");
    source.quantization.reset();
  } else if (source.quantization) {
    log_info("Merging into the base as ", name_of(*source.quantization),
             " rounds it, which is what the adapter was trained over; --original-base merges into the "
             "unrounded weights");
  }
  // An adapter's change to a weight is often smaller than the last bit of a 16-bit value.
  const DType dtype = options.dtype.value_or(model.parameters().lora() ? DType::Fp32 : source.dtype);
  const std::vector<fs::path> sources = {source.folder, model.folder()};
  throw_if_stopped();
  prepare_destination(folder, sources);
  const checkpoint::FolderLock lock(folder, checkpoint::FolderLock::Purpose::Run);
  checkpoint::Staging::recover(folder);
  refuse_a_model();  // Another command may have finished meanwhile.

  ModelWriter writer(folder, model.config().json, model.auxiliary_files(), sources,
                     ModelWriter::UnreadFiles::Refuse);
  int64_t bytes = 0;
  for (const hub::StoredTensor& tensor : merged_tensors(source, dtype)) bytes += tensor.bytes();
  checkpoint::require_space(folder, checkpoint::space_for_file(bytes) + writer.space_for_metadata(),
                            concat("the model in ", name_of(dtype)),
                            "free some space, or name another folder");
  const auto config = [&](const fs::path& staged) { write_model_config(model.config(), staged, dtype); };
  const auto weights = [&](const fs::path& staged, const hub::Metadata& metadata) {
    write_merged_weights(source, staged, dtype, options.max_file_bytes, metadata, throw_if_stopped);
    card_of_export(source).write(folder, staged);
  };
  ModelWriter::publish(&writer, folder, {config, weights}, *world);
  log_info("Wrote the model in ", name_of(dtype), " to ", folder);
}

}  // namespace shoal::models
