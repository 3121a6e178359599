#include "shoal/training/engine/checkpoints.h"

#include <algorithm>
#include <map>

#include "shoal/core/layout/shares.h"
#include "shoal/core/log.h"
#include "shoal/core/strings.h"
#include "shoal/io/checkpoint/manifest.h"
#include "shoal/io/checkpoint/staging.h"
#include "shoal/io/checkpoint/tensor_file.h"
#include "shoal/training/deepspeed/reader.h"

namespace shoal::engine {
namespace {

using Shapes = std::map<std::string, std::vector<int64_t>>;

constexpr int64_t kMaxFileBytes = int64_t{1} << 32;

// There are no files if the optimizer keeps no state, as with plain SGD.
std::optional<hub::WeightFiles> open_state_files(const fs::path& folder) {
  if (!fs::exists(folder / concat(kOptimizerStem, ".safetensors")) &&
      !fs::exists(folder / hub::weight_index_name(kOptimizerStem))) {
    return std::nullopt;
  }
  return std::make_optional<hub::WeightFiles>(folder, kOptimizerStem);
}

bool holds(const std::optional<hub::WeightFiles>& files, const zero::ParamShard& shard,
           const std::string& state) {
  const hub::StoredTensor* stored =
      files ? files->find(state_tensor_name(shard.spec().name, state)) : nullptr;
  return stored != nullptr && stored->shape == shard.spec().whole_shape();
}

// Zeroes the optimizer's state, since an engine may have trained before it loads a checkpoint.
void forget_updates(zero::ParamShard& shard) {
  if (std::exchange(shard.steps, 0) == 0) return;
  for (size_t i = 0; i < shard.rule_states(); ++i) {
    for (const layout::Range chunk : layout::chunks_of(shard.range())) {
      shard.write(zero::optimizer_state(i), chunk, at::zeros({chunk.size()}));
    }
  }
}

// Returns the shards whose parameters the checkpoint has. Checking all of them before any is loaded means
// that a refusal leaves the model unchanged.
std::vector<zero::ParamShard*> match(TrainEngine& engine, Shapes stored, const fs::path& folder, bool strict,
                                     bool frozen_left_out) {
  constexpr const char* kRemedy = "; build the same model, or pass load_module_strict=False";
  std::vector<zero::ParamShard*> found;
  for (zero::ParamShard& shard : engine.model().param_shards()) {
    const layout::TensorSpec& spec = shard.spec();
    const auto shape = stored.extract(spec.name);
    if (shape.empty()) {
      require(!strict || (frozen_left_out && !spec.trainable), folder, " has no tensor ", spec.name, kRemedy);
      continue;
    }
    require(shape.mapped() == spec.whole_shape(), folder, ": ", spec.name, " has shape [",
            join(shape.mapped()), "], but the model's has [", join(spec.whole_shape()), "]");
    found.push_back(&shard);
  }
  if (strict && !stored.empty()) {
    reject(folder, " holds ", stored.begin()->first, ", for which the model has no place", kRemedy);
  }
  return found;
}

// Reads a chunk of the shard from the extents that hold the full tensor.
at::Tensor read_chunk(const deepspeed::Extents& extents, const zero::ParamShard& shard, layout::Range chunk) {
  std::vector<at::Tensor> parts;
  for (const layout::Range run : layout::whole_runs(shard.spec(), chunk)) {
    int64_t start = 0;
    for (const deepspeed::Extent& extent : extents) {
      const layout::Range shared = run.overlap({start, start + extent.range.size()});
      if (!shared.empty()) parts.push_back(extent.part({shared.begin - start, shared.end - start}).read());
      start += extent.range.size();
    }
  }
  return at::cat(parts);
}

}  // namespace

TensorSet optimizer_tensors(const zero::ShardedModel& model) {
  TensorSet set{.stem = kOptimizerStem};
  int64_t bytes = 0;
  for (const zero::ParamShard& shard : model.param_shards()) {
    const auto add = [&](const std::string& state, zero::ModelState field) {
      set.tensors.push_back({state_tensor_name(shard.spec().name, state), &shard, field, DType::Fp32});
      bytes += shard.spec().whole_elements() * bytes_of(DType::Fp32);
    };
    for (size_t i = 0; i < shard.state_names().size(); ++i)
      add(shard.state_names()[i], zero::optimizer_state(i));
    if (shard.defers_updates()) add(zero::kTrainingMaster, zero::kMaster);
  }
  // Make enough files that the ranks can share the writing and checking evenly.
  set.max_file_bytes =
      std::clamp<int64_t>(bytes / (2 * model.world().size()), int64_t{1} << 26, kMaxFileBytes);
  return set;
}

Json update_counts(const zero::ShardedModel& model) {
  Json counts = Json::object();
  for (const zero::ParamShard& shard : model.param_shards()) {
    if (shard.spec().trainable) counts[shard.spec().name] = shard.steps;
  }
  return counts;
}

void restore_optimizer(TrainEngine& engine, const fs::path& folder, const Json& state,
                       const std::string& rule) {
  const bool same_rule = state.at("settings").at("optimizer") == rule;
  const Json counts = same_rule ? state.at("update_counts") : Json::object();
  const std::optional<hub::WeightFiles> files = open_state_files(folder);
  const auto read = [&](const zero::ParamShard& shard, const std::string& name, layout::Range part) {
    if (!holds(files, shard, name)) return at::Tensor();
    return checkpoint::read_runs(*files, state_tensor_name(shard.spec().name, name),
                                 layout::whole_runs(shard.spec(), part));
  };
  std::vector<std::string> missing;
  for (zero::ParamShard& shard : engine.model().param_shards()) {
    if (!shard.spec().trainable) continue;
    // ZenFlow's own state may be missing: it then starts a new interval.
    const bool has_state =
        std::ranges::all_of(std::span(shard.state_names()).first(shard.rule_states()),
                            [&](const std::string& name) { return holds(files, shard, name); });
    if (!counts.contains(shard.spec().name) || !has_state) {
      missing.push_back(shard.spec().name);
      forget_updates(shard);
      continue;
    }
    shard.steps = counts[shard.spec().name];
    for (size_t i = 0; i < shard.state_names().size(); ++i) {
      for (const layout::Range chunk : layout::chunks_of(shard.range())) {
        const at::Tensor values = read(shard, shard.state_names()[i], chunk);
        if (values.defined()) shard.write(zero::optimizer_state(i), chunk, values);
      }
    }
  }
  engine.zero_optimizer().restore(same_rule ? state.value("stepper", Json()) : Json(), read);
  if (missing.empty()) return;
  log_warning(folder, " has no optimizer state for ", missing.size(), " tensors, such as ", missing.front(),
              "; theirs starts from zero");
}

void require_finite_weights(const TrainEngine& engine, const std::string& what) {
  const std::optional<std::string> name = zero::find_diverged(engine.model());
  ensure(!name, "training has diverged: ", name.value_or(""), " is not finite, so ", what,
         " is not saved. Lower the learning rate; any earlier checkpoints are intact");
}

Json checkpoint_state(TrainEngine& engine, const Json& callers_keys) {
  Json state = {{"progress", engine.state().to_json()}};
  state.update(callers_keys, /*merge_objects=*/true);
  state["progress"].update(engine.state().scaler.state().to_json());
  state["update_counts"] = update_counts(engine.model());
  if (Json own = engine.zero_optimizer().state(); !own.is_null()) state["stepper"] = std::move(own);
  return state;
}

void save(TrainEngine& engine, const fs::path& parent, const std::string& tag, const SaveOptions& options) {
  require(!tag.empty() && !tag.starts_with('.') && tag.find('/') == std::string::npos && tag != "latest",
          "the tag \"", tag, "\" cannot name a checkpoint's folder; use a plain name such as global_step10");
  const zero::ShardedModel& model = engine.model();
  model.world().barrier("saving the tag " + tag);
  const fs::path target = parent / tag;
  require(!fs::exists(target) || fs::is_empty(target) || checkpoint::has_manifest(target) ||
              deepspeed::is_tag(target),
          target, " is not a checkpoint, and saving would replace all of it; name a new folder");
  require_finite_weights(engine, tag);

  std::vector<TensorSet> sets = {{.stem = "model", .max_file_bytes = kMaxFileBytes},
                                 optimizer_tensors(model)};
  Json keys = {{"settings",
                {{"dtype", name_of(engine.state().dtype)},
                 {"optimizer", options.rule ? Json(*options.rule) : Json()}}}};
  keys.update(options.callers_keys);
  keys["frozen"] = Json::array();
  keys["frozen_left_out"] = !options.with_frozen;
  for (const zero::ParamShard& shard : model.param_shards()) {
    const layout::TensorSpec& spec = shard.spec();
    if (!spec.trainable && !options.with_frozen) continue;
    if (!spec.trainable) keys["frozen"].push_back(spec.name);
    const zero::ModelState field = spec.trainable ? zero::kLatestMaster : zero::kWeight;
    sets[0].tensors.push_back({spec.name, &shard, field, shard.dtype(field)});
  }
  require(!sets[0].tensors.empty(), "there are no parameters to save");
  Json state = checkpoint_state(engine, keys);
  state.emplace("stepper", nullptr);  // These manifests have the key even without ZenFlow.

  checkpoint::Staging staging(parent, model.world());
  const std::vector<checkpoint::FileRecord> records = write_tensors(model, staging.path(), sets);
  if (model.world().rank() == 0) {
    if (options.add_files) options.add_files(staging.path());
    checkpoint::write_manifest(staging.path(), state, records);
  }
  staging.publish_as(tag);
}

Json load(TrainEngine& engine, const fs::path& folder, const LoadOptions& options) {
  Json state = checkpoint::verify(folder, engine.model().world());
  const hub::WeightFiles files(folder);
  Shapes stored;
  for (const std::string& name : files.names()) stored[name] = files.find(name)->shape;
  const std::vector<zero::ParamShard*> param_shards =
      match(engine, stored, folder, options.strict, state.value("frozen_left_out", false));
  engine.apply_pending_updates();  // They belong to the weights that are about to be replaced.
  for (const zero::ParamShard* shard : param_shards) {
    const layout::TensorSpec& spec = shard->spec();
    for (const layout::Range chunk : layout::chunks_of(shard->range())) {
      shard->assign(chunk, checkpoint::read_runs(files, spec.name, layout::whole_runs(spec, chunk)));
    }
  }
  engine.discard_gradients();
  if (options.optimizer) restore_optimizer(engine, folder, state, options.rule);
  engine.refresh_weights();
  if (!options.optimizer) return state;

  const auto scale = optim::LossScaler::State::from_json(state.at("progress"));
  // A run without loss scaling saves a scale of 1, which is too low a start for a run with it.
  if (scale.scale != 1 || engine.state().scaler.scale() == 1) engine.state().scaler.restore(scale);
  return state;
}

std::vector<double> load_deepspeed(TrainEngine& engine, const fs::path& folder, const LoadOptions& options) {
  const deepspeed::ZeroCheckpoint found = deepspeed::read_checkpoint(folder, std::nullopt);
  require(!options.optimizer || options.rule == "AdamW" || options.rule == "Adam", folder,
          " holds Adam's state, but the optimizer is ", options.rule, "; pass load_optimizer_states=False");
  Shapes stored;
  std::map<std::string, const deepspeed::Parameter*> sources;
  for (const deepspeed::Parameter& parameter : found.parameters) {
    stored[parameter.name] = parameter.shape.sizes;
    sources[parameter.name] = &parameter;
  }
  const std::vector<zero::ParamShard*> param_shards = match(engine, stored, folder, options.strict, false);
  deepspeed::verify(found);
  engine.apply_pending_updates();  // They belong to the weights that are about to be replaced.
  for (zero::ParamShard* shard : param_shards) {
    const deepspeed::Parameter& source = *sources.at(shard->spec().name);
    const bool with_state = options.optimizer && shard->spec().trainable;
    if (with_state) shard->steps = source.updates;
    for (const layout::Range chunk : layout::chunks_of(shard->range())) {
      shard->assign(chunk, read_chunk(source.values, *shard, chunk));
      for (size_t i = 0; with_state && i < source.moments.size(); ++i) {
        shard->write(zero::optimizer_state(i), chunk, read_chunk(source.moments[i], *shard, chunk));
      }
    }
  }
  engine.refresh_weights();
  engine.discard_gradients();
  if (options.optimizer && found.dtype == DType::Fp16) engine.state().scaler.restore(found.loss_scale);
  std::vector<double> rates;
  rates.reserve(found.groups.size());
  for (const deepspeed::GroupSettings& group : found.groups) rates.push_back(group.lr);
  return rates;
}

}  // namespace shoal::engine
