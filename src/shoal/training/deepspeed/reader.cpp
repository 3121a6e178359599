#include "shoal/training/deepspeed/reader.h"

#include <cmath>
#include <set>

#include "shoal/core/strings.h"

namespace shoal::deepspeed {
namespace {

// Any key of the saved config may be absent, and a release before 0.20.3 may have kept a mere path.
std::optional<Value> find_path(std::optional<Value> value, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) value = value ? value->find(key) : std::nullopt;
  return value;
}

std::optional<int64_t> find_integer(const Value& root, std::initializer_list<std::string_view> keys) {
  const std::optional<Value> value = find_path(root, keys);
  return value && value->is(Node::Kind::Integer) ? std::optional(value->integer()) : std::nullopt;
}

void refuse_other_layouts(const fs::path& folder, const Value& model) {
  const auto degree = [&](const char* key) {
    return find_integer(model, {"checkpoint_parallel_dimensions", key});
  };
  const auto refuse_if = [&](bool condition, const char* feature) {
    require(!condition, folder, " was saved with ", feature, ", which cannot be imported",
            kWeightsOnlyRemedy);
  };
  refuse_if(degree("pp_degree") > 1, "pipeline parallelism");
  refuse_if(degree("tp_degree").value_or(model["mp_world_size"].count()) > 1, "tensor parallelism");
  refuse_if(!model.find("param_shapes"), "ZeRO stage 0 or without an optimizer");
  // DeepSpeed's ZenFlow stores matrices transposed.
  refuse_if(find_path(model, {"ds_config", "zero_optimization", "zenflow"}).has_value(), "ZenFlow");
  for (const auto& [name, tensor] : model["module"].entries()) {
    require(!name.starts_with("base_model.model.") && name.find(".lora_") == std::string::npos, folder,
            " holds PEFT parameters, such as ", name,
            ", which cannot be imported; give its adapter's folder to `shoal train` as --adapter");
  }
}

// Without the config, ZenFlow shows only in weights that are transposed views, or at stage 3 in the shapes.
void refuse_transposed_views(const ZeroCheckpoint& found, const TorchFile& model) {
  const std::optional<Value> config = model.root().find("ds_config");
  if (config && config->is(Node::Kind::Dict)) return;
  for (const Parameter& parameter : found.parameters) {
    if (parameter.trainable)
      model.tensor(model.root()["module"][parameter.name]);  // Throws unless contiguous.
  }
}

void refuse_other_optimizers(const fs::path& folder, const Value& inner) {
  const auto refuse = [&](const std::string& sign) {
    reject(folder, " holds the state of ", sign, ", and only that of Adam or AdamW can be imported",
           kWeightsOnlyRemedy);
  };
  require(!inner.is(Node::Kind::Sequence), folder,
          " was saved with elastic_checkpoint, which cannot be imported", kWeightsOnlyRemedy);
  for (const Value& group : inner["param_groups"].items()) {
    if (find_integer(group, {"use_muon"}) > 0) refuse("Muon");
    if (group.find("max_coeff")) refuse("Lamb");
    if (!group.find("betas")) refuse("an optimizer without betas");
  }
  const std::set<std::string> adam = {"step", kMomentNames[0], kMomentNames[1]};
  for (const auto& [index, state] : inner["state"].entries()) {
    std::set<std::string> names;
    for (const auto& [name, tensor] : state.entries()) names.insert(name);
    const bool has_others = !std::includes(adam.begin(), adam.end(), names.begin(), names.end());
    if (has_others || (!names.empty() && !names.contains(kMomentNames[1]))) {
      refuse("an optimizer that keeps " + join(names));
    }
  }
}

// torch's optimizers record whether their weight decay is decoupled. DeepSpeed's decouple it unless the
// config says otherwise.
bool decouples_decay(const Value& model, const Value& group) {
  if (const auto said = find_integer(group, {"decoupled_weight_decay"})) return *said != 0;
  const std::optional<Value> type = find_path(model, {"ds_config", "optimizer", "type"});
  return !type || to_lower(type->text()) != "adam" ||
         find_integer(model, {"ds_config", "optimizer", "params", "adam_w_mode"}) != 0;
}

optim::LossScaler::State read_loss_scale(const std::optional<Value>& scaler) {
  if (!scaler) return {};
  const Value scale = (*scaler)["cur_scale"];
  scale.expect(std::isfinite(scale.real()) && scale.real() > 0, "positive");
  if (!scaler->find("cur_iter")) return {.scale = scale.real()};
  return {.scale = scale.real(),
          .hysteresis_left = (*scaler)["cur_hysteresis"].integer(),
          .clean_steps = (*scaler)["cur_iter"].count() - (*scaler)["last_overflow_iter"].integer() - 1};
}

int64_t read_micro_batch(const Value& model, int64_t rows_per_rank) {
  const int64_t passes = find_integer(model, {"ds_config", "gradient_accumulation_steps"}).value_or(1);
  const std::optional<int64_t> given = find_integer(model, {"ds_config", "train_micro_batch_size_per_gpu"});
  return std::max<int64_t>(1, given.value_or(rows_per_rank / std::max<int64_t>(1, passes)));
}

}  // namespace

ZeroCheckpoint read_checkpoint(const fs::path& source, const std::optional<std::string>& tag) {
  const TagFolder folder(source, tag);
  const TorchFile model_file(folder.model_file(0));
  const Value& model = model_file.root();
  refuse_other_layouts(folder.path(), model);
  const TorchFile optimizer_file(folder.optimizer_file(0));
  refuse_other_optimizers(folder.path(), inner_state(optimizer_file));

  ZeroCheckpoint found{.folder = folder.path(),
                       .ranks = count_partitions(optimizer_file),
                       .parameters = locate_parameters(folder, model_file, optimizer_file),
                       .steps = model["global_steps"].count(),
                       .skipped_steps = model["skipped_steps"].count(),
                       .samples = model["global_samples"].count(),
                       .loss_scale = read_loss_scale(zero_state(optimizer_file).find("loss_scaler"))};
  require(found.steps > found.skipped_steps && !found.parameters.empty(), folder.path(),
          " was saved before any update; train from the model itself");
  model["global_samples"].expect(found.samples >= found.steps, "at least global_steps");
  refuse_transposed_views(found, model_file);
  // Stage 3 empties the tensors of the state dict, but they keep their dtype.
  found.dtype = model_file.tensor(model["module"][found.parameters.front().name]).extent.dtype;
  found.micro_batch = read_micro_batch(model, found.samples / found.steps / found.ranks);

  const Value groups = inner_state(optimizer_file)["param_groups"];
  const Value first = groups.item(0);
  found.decoupled_decay = decouples_decay(model, first);
  found.betas = {first["betas"].item(0).real(), first["betas"].item(1).real()};
  found.eps = first["eps"].real();
  for (const Value& group : groups.items()) {
    found.groups.push_back({group["lr"].real(), group["weight_decay"].real()});
  }
  return found;
}

void verify(const ZeroCheckpoint& checkpoint) {
  std::set<const ZipMember*> seen;
  const auto verify_new = [&](const Extents& extents) {
    for (const Extent& extent : extents) {
      if (seen.insert(extent.member.get()).second) extent.member->verify();
    }
  };
  for (const Parameter& parameter : checkpoint.parameters) {
    verify_new(parameter.values);
    for (const Extents& moment : parameter.moments) verify_new(moment);
  }
}

}  // namespace shoal::deepspeed
