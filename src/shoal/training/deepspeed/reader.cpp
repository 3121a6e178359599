#include "shoal/training/deepspeed/reader.h"

#include <cmath>
#include <set>

#include "shoal/core/error.h"
#include "shoal/core/parallel.h"
#include "shoal/core/strings.h"

namespace shoal::deepspeed {
namespace {

// A parameter group, or at stage 3 a sub-group. Each of its buffers has one extent from each rank.
struct Group {
  Extents masters;
  std::vector<Extents> moments;
  int64_t updates = 0;
};

Value zero_state(const TorchFile& file) { return file.root()["optimizer_state_dict"]; }

bool is_stage_3(const TorchFile& optimizer) {
  return zero_state(optimizer).find("fp32_flat_groups").has_value();
}

// The state dict of the optimizer that ZeRO wraps.
Value inner_state(const TorchFile& file) {
  return zero_state(file)[is_stage_3(file) ? "optimizer_state_dict" : "base_optimizer_state"];
}

// The number of ranks over which the optimizer's state is partitioned.
int64_t count_partitions(const TorchFile& file) {
  const Value counts = zero_state(file)["partition_count"];
  const int64_t ranks = (counts.is(Node::Kind::Sequence) ? counts.item(0) : counts).count();
  counts.expect(ranks > 0, "positive");
  return ranks;
}

int64_t count_elements(const Extents& extents) {
  int64_t elements = 0;
  for (const Extent& extent : extents) elements += extent.range.size();
  return elements;
}

// DeepSpeed's optimizers store the step count as an integer and torch's as a tensor. The oldest store it in
// the parameter group.
int64_t read_updates(const TorchFile& file, const Value& state) {
  const Value step = state.find("step") ? state["step"] : inner_state(file)["param_groups"].item(0)["step"];
  if (step.is(Node::Kind::Integer)) return step.count();
  const Extent extent = file.tensor(step).extent;
  step.expect(extent.range.size() == 1, "one number");
  extent.member->verify();
  const double updates = extent.read().item<double>();
  step.expect(updates >= 0 && updates <= hub::kMaxCount, "a count");
  return static_cast<int64_t>(updates);
}

void add_moments(const TorchFile& file, const Value& state, Group& group) {
  group.moments.resize(kMomentNames.size());
  for (size_t i = 0; i < kMomentNames.size(); ++i) {
    group.moments[i].push_back(file.tensor(state[kMomentNames[i]]).extent);
  }
  const int64_t updates = read_updates(file, state);
  state.expect(group.masters.size() == 1 || updates == group.updates, "of the same step as rank 0's");
  group.updates = updates;
}

std::vector<Group> read_groups(const TagFolder& folder, int64_t ranks, size_t count) {
  std::vector<Group> groups(count);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const TorchFile file(folder.optimizer_file(rank));
    const Value masters =
        zero_state(file)[is_stage_3(file) ? "fp32_flat_groups" : "single_partition_of_fp32_groups"];
    masters.expect(count_partitions(file) == ranks && masters.items().size() == count,
                   concat("one of ", ranks, " ranks' shares of ", count, " groups"));
    for (size_t index = 0; index < count; ++index) {
      groups[index].masters.push_back(file.tensor(masters.item(index)).extent);
      const std::optional<Value> state = inner_state(file)["state"].find(std::to_string(index));
      if (state && !state->entries().empty()) add_moments(file, *state, groups[index]);
    }
  }
  return groups;
}

// Stages 1 and 2 concatenate a group's parameters, and cut the result into one slice for each rank.
Extents extents_in_concatenated(const Extents& buffer, layout::Range range) {
  Extents parts;
  for (const Extent& extent : buffer) {
    if (const Extent part = extent.part(range); !part.range.empty()) parts.push_back(part);
    range = {range.begin - extent.range.size(), range.end - extent.range.size()};
  }
  return parts;
}

// Stage 3 cuts each parameter into equal slices, and pads the last. `range` is the same on every rank.
Extents extents_in_each_rank(const Extents& buffer, layout::Range range, int64_t elements) {
  Extents parts;
  for (const Extent& extent : buffer) {
    parts.push_back(extent.part(range).part({0, elements}));
    elements -= std::min(elements, range.size());
  }
  return parts;
}

// Whether the ranks' slices have the right length for parameters that end at `end`.
bool fits(const Extents& buffer, int64_t end, int64_t ranks, bool stage_3) {
  if (std::ssize(buffer) != ranks) return false;
  if (stage_3) {
    return std::all_of(buffer.begin(), buffer.end(), [&](const Extent& e) { return e.range.size() == end; });
  }
  const int64_t padding = count_elements(buffer) - end;
  return padding >= 0 && padding < 2 * ranks;
}

void add_trainable(const TagFolder& folder, const Value& group_shapes, const TorchFile& optimizer,
                   std::vector<Parameter>& parameters) {
  const bool stage_3 = is_stage_3(optimizer);
  const int64_t ranks = count_partitions(optimizer);
  const std::optional<Value> gaps = zero_state(optimizer).find("param_alignment_paddings");
  const std::vector<Group> groups = read_groups(folder, ranks, group_shapes.items().size());
  for (size_t index = 0; index < groups.size(); ++index) {
    const Group& group = groups[index];
    int64_t offset = 0;
    size_t place = 0;
    for (const auto& [name, sizes] : group_shapes.item(index).entries()) {
      const Shape shape = hub::read_shape(sizes);
      const layout::Range range{offset,
                                offset + (stage_3 ? ceil_div(shape.elements, ranks) : shape.elements)};
      const auto cut = [&](const Extents& buffer) {
        return stage_3 ? extents_in_each_rank(buffer, range, shape.elements)
                       : extents_in_concatenated(buffer, range);
      };
      parameters.push_back({name, shape, true, cut(group.masters), {}, group.updates});
      for (const Extents& moment : group.moments) parameters.back().moments.push_back(cut(moment));
      offset = range.end + (gaps ? gaps->item(index).item(place++).count() : 0);
    }
    const auto is_whole = [&](const Extents& buffer) { return fits(buffer, offset, ranks, stage_3); };
    require(is_whole(group.masters) && std::all_of(group.moments.begin(), group.moments.end(), is_whole),
            "the optimizer files in ", folder.path(), " do not fit the shapes of parameter group ", index,
            "; they must all come from one save");
  }
}

void add_frozen_fragments(const TagFolder& folder, const Value& shapes, int64_t ranks,
                          std::vector<Parameter>& parameters) {
  const size_t first = parameters.size();
  for (const auto& [name, sizes] : shapes.entries())
    parameters.push_back({name, hub::read_shape(sizes), false});
  const std::span<Parameter> frozen = std::span(parameters).subspan(first);
  for (int64_t rank = 0; rank < ranks && !frozen.empty(); ++rank) {
    const TorchFile file(folder.model_file(rank));
    for (Parameter& parameter : frozen) {
      const int64_t share = ceil_div(parameter.shape.elements, ranks);
      const Value fragment = file.root()["frozen_param_fragments"][parameter.name];
      const Extent extent = file.tensor(fragment).extent;
      fragment.expect(extent.range.size() == share, "an equal share of its parameter");
      parameter.values.push_back(
          extent.part({0, parameter.shape.elements - std::min(parameter.shape.elements, rank * share)}));
    }
  }
}

// Below stage 3 the state dict has full tensors. Those that are not trainable parameters, buffers or aliases
// are the frozen parameters.
void add_frozen_from_module(const TorchFile& model, std::vector<Parameter>& parameters) {
  std::set<std::string> others;
  for (const Parameter& parameter : parameters) others.insert(parameter.name);
  for (const Value& buffer : model.root()["buffer_names"].items()) others.insert(buffer.text());
  for (const auto& [alias, original] : model.root()["shared_params"].entries()) others.insert(alias);
  for (const auto& [name, value] : model.root()["module"].entries()) {
    if (others.contains(name)) continue;
    const auto [shape, extent] = model.tensor(value);
    parameters.push_back({name, shape, false, {extent}});
  }
}

// The state dict has whole buffers at every stage.
void add_buffers(const TorchFile& model, const std::set<std::string>& wanted,
                 std::vector<Parameter>& parameters) {
  for (const Value& buffer : model.root()["buffer_names"].items()) {
    if (!wanted.contains(buffer.text())) continue;
    const auto [shape, extent] = model.tensor(model.root()["module"][buffer.text()]);
    Parameter parameter{buffer.text(), shape, false, {extent}};
    parameter.is_buffer = true;
    parameters.push_back(std::move(parameter));
  }
}

// Returns the trainable and frozen parameters, without buffers or the aliases of tied parameters. The two
// files are rank 0's.
std::vector<Parameter> locate_parameters(const TagFolder& folder, const TorchFile& model,
                                         const TorchFile& optimizer) {
  std::vector<Parameter> parameters;
  add_trainable(folder, model.root()["param_shapes"], optimizer, parameters);
  if (!is_stage_3(optimizer)) {
    add_frozen_from_module(model, parameters);
  } else if (const std::optional<Value> shapes = model.root().find("frozen_param_shapes")) {
    add_frozen_fragments(folder, *shapes, count_partitions(optimizer), parameters);
  }
  return parameters;
}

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
  const int64_t grad_accum = find_integer(model, {"ds_config", "gradient_accumulation_steps"}).value_or(1);
  const std::optional<int64_t> given = find_integer(model, {"ds_config", "train_micro_batch_size_per_gpu"});
  return std::max<int64_t>(1, given.value_or(rows_per_rank / std::max<int64_t>(1, grad_accum)));
}

}  // namespace

ZeroCheckpoint read_checkpoint(const fs::path& source, const std::optional<std::string>& tag,
                               const std::set<std::string>& wanted) {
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
  if (!wanted.empty()) add_buffers(model_file, wanted, found.parameters);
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
