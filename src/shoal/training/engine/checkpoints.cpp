#include "shoal/training/engine/checkpoints.h"

#include <map>

#include "shoal/core/layout/shares.h"
#include "shoal/core/strings.h"
#include "shoal/io/checkpoint/manifest.h"
#include "shoal/io/checkpoint/staging.h"
#include "shoal/io/checkpoint/tensor_file.h"
#include "shoal/training/deepspeed/reader.h"

namespace shoal::engine {
namespace {

using Shapes = std::map<std::string, std::vector<int64_t>>;

constexpr int64_t kMaxFileBytes = int64_t{1} << 32;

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

// For each chunk of the shard, calls read(its ranges in the full tensor) and then write(chunk, values).
template <typename Read, typename Write>
void copy_shard(const zero::ParamShard& shard, const Read& read, const Write& write) {
  for (const layout::Range chunk : layout::chunks_of(shard.range())) {
    write(chunk, read(layout::whole_runs(shard.spec(), chunk)));
  }
}

template <typename Read>
void load_weights(const zero::ParamShard& shard, const Read& read) {
  copy_shard(shard, read,
             [&](layout::Range chunk, const at::Tensor& values) { shard.assign(chunk, values); });
}

auto reader_of(const deepspeed::Extents& extents) {
  return [&extents](const std::vector<layout::Range>& runs) {
    std::vector<at::Tensor> parts;
    for (const layout::Range run : runs) {
      int64_t start = 0;
      for (const deepspeed::Extent& extent : extents) {
        const layout::Range shared = run.overlap({start, start + extent.range.size()});
        if (!shared.empty()) parts.push_back(extent.part({shared.begin - start, shared.end - start}).read());
        start += extent.range.size();
      }
    }
    return at::cat(parts);
  };
}

}  // namespace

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
    load_weights(*shard, [&](const std::vector<layout::Range>& runs) {
      return checkpoint::read_runs(files, shard->spec().name, runs);
    });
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
    load_weights(*shard, reader_of(source.values));
    if (!options.optimizer || !shard->spec().trainable) continue;
    shard->steps = source.updates;
    for (size_t i = 0; i < source.moments.size(); ++i) {
      copy_shard(*shard, reader_of(source.moments[i]), [&](layout::Range chunk, const at::Tensor& values) {
        shard->write(zero::optimizer_state(i), chunk, values);
      });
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
