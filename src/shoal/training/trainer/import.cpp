#include "shoal/training/trainer/import.h"

#include <algorithm>
#include <map>

#include "shoal/core/log.h"
#include "shoal/core/strings.h"
#include "shoal/io/checkpoint/checkpoint_manager.h"
#include "shoal/io/checkpoint/disk_space.h"
#include "shoal/io/checkpoint/folder_lock.h"
#include "shoal/io/checkpoint/tensor_file.h"
#include "shoal/io/hub/resolve.h"
#include "shoal/models/model.h"
#include "shoal/models/model_writer.h"
#include "shoal/training/deepspeed/reader.h"
#include "shoal/training/engine/checkpoints.h"

namespace shoal::trainer {
namespace {

using deepspeed::Parameter;
using deepspeed::ZeroCheckpoint;

// The tensors of one safetensors file or set of files, and where DeepSpeed's files have their values.
struct Copies {
  std::vector<hub::StoredTensor> tensors;
  std::map<std::string, const deepspeed::Extents*> sources;

  void add(const hub::StoredTensor& tensor, const deepspeed::Extents& source) {
    tensors.push_back(tensor);
    sources[tensor.name] = &source;
  }
};

// Reads the checkpoint with those of its buffers that the model has, and checks every name and shape.
ZeroCheckpoint read_for_model(const ImportOptions& options, const nn::ModelConfig& config) {
  require(
      !config.storage.is_wrapped, options.source,
      " cannot be imported for a multimodal model; save its weights with zero_to_fp32, and train from those");
  const nn::Decoder decoder(config, {});
  std::set<std::string> names;
  std::map<std::string, std::vector<int64_t>> wanted;
  for (const layout::TensorSpec& spec : decoder.parameters().specs()) {
    names.insert(spec.name);
    wanted[spec.name] = spec.shape;
  }
  ZeroCheckpoint found = deepspeed::read_checkpoint(options.source, options.tag, names);
  constexpr const char* kRemedy = "; give the model that it was trained from as --model";
  for (const Parameter& parameter : found.parameters) {
    const auto place = wanted.extract(parameter.name);
    require(!place.empty(), found.folder, " holds ", parameter.name, ", for which the model has no place",
            kRemedy);
    require(place.mapped() == parameter.shape.sizes, found.folder, ": ", parameter.name, " has shape [",
            join(parameter.shape.sizes), "], but the model's config calls for [", join(place.mapped()), "]",
            kRemedy);
  }
  if (wanted.empty()) return found;
  reject(found.folder, " has no tensor ", wanted.begin()->first, kRemedy,
         ", and save without exclude_frozen_parameters");
}

const char* optimizer_name(const ZeroCheckpoint& found) { return found.decoupled_decay ? "AdamW" : "Adam"; }

Json describe_state(const ZeroCheckpoint& found) {
  Json progress = engine::Progress{found.steps, found.skipped_steps, found.samples}.to_json();
  progress.update(
      {{"epoch", 0}, {"row", found.samples}});  // Resuming wraps the row around the data's length.
  progress.update(found.loss_scale.to_json());
  const int64_t rows = found.samples / found.steps;
  Json counts = Json::object();
  for (const Parameter& parameter : found.parameters) {
    if (!parameter.moments.empty()) counts[parameter.name] = parameter.updates;
  }
  return {{"progress", progress},
          {"batch",
           {{"rows_per_step", rows},
            {"micro_batch", found.micro_batch},
            {"grad_accum", rows / found.ranks / found.micro_batch}}},
          {"settings",
           {{"dtype", name_of(found.dtype)},
            {"optimizer", optimizer_name(found)},
            {"betas", found.betas},
            {"eps", found.eps}}},
          {"update_counts", counts}};
}

void write_copies(const Copies& copies, const fs::path& folder, const std::string& stem,
                  std::vector<checkpoint::FileRecord>& records,
                  const std::function<void()>& throw_if_stopped) {
  if (copies.tensors.empty()) return;
  const std::vector<hub::PlannedFile> plan =
      hub::plan_weight_files(copies.tensors, models::kMaxWeightFileBytes, stem);
  for (const hub::PlannedFile& file : plan) {
    checkpoint::TensorFileWriter writer(folder, file);
    for (const hub::StoredTensor& tensor : file.tensors) {
      for (const deepspeed::Extent& extent : *copies.sources.at(tensor.name)) {
        for (const layout::Range chunk : layout::chunks_of({0, extent.range.size()})) {
          throw_if_stopped();
          writer.append(extent.part(chunk).read(), tensor.dtype);
        }
      }
    }
    records.push_back(writer.finish());
  }
  checkpoint::write_index_if_sharded(folder, stem, plan);
}

void plan_copies(const ZeroCheckpoint& found, Copies& weights, Copies& moments) {
  for (const Parameter& parameter : found.parameters) {
    const std::vector<int64_t>& shape = parameter.shape.sizes;
    const DType untrained = parameter.is_buffer ? parameter.values.front().dtype : found.dtype;
    weights.add({parameter.name, shape, parameter.trainable ? DType::Fp32 : untrained}, parameter.values);
    for (size_t i = 0; i < parameter.moments.size(); ++i) {
      moments.add({engine::state_tensor_name(parameter.name, deepspeed::kMomentNames[i]), shape, DType::Fp32},
                  parameter.moments[i]);
    }
  }
}

// Files that a killed import left behind do not count.
void require_empty(const fs::path& output) {
  const auto is_leftover = [](const fs::path& entry) {
    return entry.filename().string().starts_with(".shoal-") ||
           entry.filename() == checkpoint::kCheckpointsFolder;
  };
  for (const fs::path& folder : {output, output / checkpoint::kCheckpointsFolder}) {
    require(!fs::is_directory(folder) || std::all_of(fs::directory_iterator(folder), {}, is_leftover), output,
            " is not empty; name a new folder as --output");
  }
}

// From now on these settings come from the flags of `shoal train`, so the user needs to know them.
void report_settings(const ZeroCheckpoint& found) {
  log_info("It was trained in ", name_of(found.dtype), " with ", optimizer_name(found), ", at ",
           found.samples / found.steps, " rows a step");
  for (size_t i = 0; i < found.groups.size(); ++i) {
    log_info("Parameter group ", i, ": last lr ", found.groups[i].lr, ", weight decay ",
             found.groups[i].weight_decay);
  }
  std::vector<std::string> frozen;
  for (const Parameter& parameter : found.parameters) {
    if (!parameter.trainable && !parameter.is_buffer) frozen.push_back(parameter.name);
  }
  if (!frozen.empty()) {
    log_info("Frozen tensors: ", frozen.size(), ", such as ", frozen.front(), "; --freeze keeps them so");
  }
}

}  // namespace

void import_deepspeed(const ImportOptions& options, const std::function<void()>& throw_if_stopped) {
  require_empty(options.output);
  const fs::path model_folder = hub::resolve_model(options.model, hub::RequiredFiles::Metadata);
  const nn::ModelConfig config = models::read_model_config(model_folder);
  const ZeroCheckpoint found = read_for_model(options, config);
  log_info("Importing ", found.folder, ": step ", found.steps, ", from ", found.ranks, " ranks");
  deepspeed::verify(found);

  throw_if_stopped();
  models::prepare_destination(options.output, {});
  const checkpoint::FolderLock lock(options.output, checkpoint::FolderLock::Purpose::Run);
  const models::ModelWriter destination(options.output, config.json,
                                        models::read_auxiliary_files(model_folder), {model_folder},
                                        models::ModelWriter::UnreadFiles::Refuse);
  Copies weights, moments;
  plan_copies(found, weights, moments);
  checkpoint::require_space(options.output,
                            destination.space_for_metadata() +
                                checkpoint::space_for_tensors(weights.tensors) +
                                checkpoint::space_for_tensors(moments.tensors),
                            "the checkpoint", "free some space, or pass another --output");
  const auto write = [&](const fs::path& folder) {
    std::vector<checkpoint::FileRecord> records;
    write_copies(weights, folder, "model", records, throw_if_stopped);
    write_copies(moments, folder, engine::kOptimizerStem, records, throw_if_stopped);
    models::write_model_config(config, folder, found.dtype);
    models::write_auxiliary_files(folder, destination.auxiliary_files());
    return records;
  };
  const auto world = comm::single_rank();
  const fs::path saved =
      checkpoint::CheckpointManager(options.output / checkpoint::kCheckpointsFolder, *world)
          .save(found.steps, describe_state(found), write, std::nullopt);
  report_settings(found);
  log_info("Wrote ", saved, "; continue it with `shoal train`, the same --output and --resume");
}

}  // namespace shoal::trainer
