#include "shoal/models/model.h"

#include <set>

#include "shoal/core/layout/shares.h"
#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/core/strings.h"
#include "shoal/io/checkpoint/tensor_file.h"
#include "shoal/io/hub/resolve.h"
#include "shoal/models/family_experts.h"

namespace shoal::models {
namespace {

bool holds_different_values(const hub::WeightFiles& files, const std::string& one, const std::string& other) {
  if (files.find(one) == nullptr || files.find(other) == nullptr) return false;
  if (files.find(one)->shape != files.find(other)->shape) return true;
  for (const layout::Range chunk : layout::chunks_of({0, files.find(one)->elements()})) {
    const auto values = [&](const std::string& name) {
      return checkpoint::read_range(files, name, chunk).to(at::kFloat);
    };
    if (!values(one).equal(values(other))) return true;
  }
  return false;
}

// Empty if the model starts from random weights.
std::optional<hub::WeightFiles> open_base(const fs::path& folder, bool random_weights) {
  if (random_weights || std::distance(fs::directory_iterator(folder), {}) == 1) {
    log_info("Starting from random weights",
             random_weights ? "" : ", since the model's folder has only config.json");
    return std::nullopt;
  }
  require(hub::has_weights(folder), folder,
          " has no model.safetensors; add the weights, or pass --random-init to train from scratch");
  return hub::WeightFiles(folder);
}

// Returns a parameter's name in the files. A model that was saved without its head, as GPT-2 and OPT were,
// lacks the first component of every name.
std::string stored_name(const hub::WeightFiles& files, const std::string& name) {
  const std::string bare = name.substr(name.find('.') + 1);
  return files.find(name) == nullptr && files.find(bare) != nullptr ? bare : name;
}

// Whether it is one of the constants that older versions of transformers saved among the weights.
bool is_buffer(const std::string& name) {
  return name.ends_with("rotary_emb.inv_freq") || name.ends_with(".attn.bias") ||
         name.ends_with(".attn.masked_bias") || name.ends_with(".attention.bias") ||
         name.ends_with(".attention.masked_bias");
}

// Reads config.json, and corrects it for how the files store the experts and whether the head is really tied.
nn::ModelConfig read_base_config(const fs::path& folder, const std::optional<hub::WeightFiles>& files) {
  nn::ModelConfig config = read_model_config(folder);
  if (!files) return config;
  const Spelling spelling = Spelling::in(&*files, config);
  const auto stored = [&](const std::string& name) {
    return stored_name(*files, spelling.of(name, config.names));
  };
  families::follow_stored_experts(
      [&](const std::string& name) { return files->find(stored(name)) != nullptr; }, config);
  if (config.tied && holds_different_values(*files, spelling.of(nn::kHeadName, config.names),
                                            stored(config.names.embedding_weight()))) {
    log_warning(folder, " ties ", nn::kHeadName,
                " to the embedding but stores different values; as in transformers, they stay apart");
    config.tied = false;
  }
  return config;
}

// The config comes first, so that an unsupported model is refused before its weights are downloaded.
fs::path fetch(const ModelOptions& options) {
  fs::path folder = fetch_metadata(options.name);
  return options.random_weights ? folder : hub::resolve_model(options.name, hub::RequiredFiles::Weights);
}

// Returns a name that finds the same model from any working folder, and after later commits to its
// repository.
std::string pinned_name(const std::string& name, const fs::path& folder) {
  if (fs::is_directory(name)) return fs::canonical(name);
  return concat(hub::parse_repo_name(name, hub::kModelRepo).value().repository, "@",
                folder.filename().string());
}

at::Tensor fill(const layout::TensorSpec& spec, layout::Range range, const RandomKey& key, double deviation) {
  if (spec.fill == layout::Fill::Zeros) return at::zeros({range.size()}, at::kFloat);
  if (spec.fill == layout::Fill::Ones) return at::ones({range.size()}, at::kFloat);
  at::Tensor values = at::empty({range.size()}, at::kFloat);
  float* cells = values.data_ptr<float>();
  const double bound = 1 / std::sqrt(spec.whole_shape().back());
  parallel_blocks(range.size(), 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      cells[i] = static_cast<float>(spec.fill == layout::Fill::Normal
                                        ? deviation * key.normal(range.begin + i)
                                        : bound * (2 * key.uniform(range.begin + i) - 1));
    }
  });
  return values;
}

}  // namespace

Model::Model(const ModelOptions& options) : Model(options, Tuning(options), nullptr) {}

Model::Model(const ModelOptions& options, Tuning tuning, const Model* same_base)
    : options_(options),
      folder_(same_base != nullptr ? same_base->folder_ : fetch(options)),
      base_(same_base != nullptr ? same_base->base_ : open_base(folder_, options.random_weights)),
      base_config_(same_base != nullptr ? same_base->base_config_ : read_base_config(folder_, base_)),
      base_spelling_(Spelling::in(base_files(), base_config_)),
      spelling_(base_spelling_),
      config_(fitted_to_adapter(base_config_, tuning.options)),
      decoder_(config_, tuning.options,
               {options.parallelism.group,
                plan_split(config_, options.parallelism.group->size(), options.parallelism.rules)}),
      auxiliary_files_(same_base != nullptr ? AuxiliaryFiles() : read_auxiliary_files(folder_)),
      fill_key_(RandomKey(options.seed).with("weights")) {
  require(base_ || !parameters().lora(),
          "LoRA needs a trained base model; an adapter for random weights is of no use");
  if (options.trainers && parameters().lora()) parameters().adapter()->check_training();
  if (base_ && same_base == nullptr) copied_tensors_ = check(*base_, folder_);
  if (options.trainers || (options.adapter && BaseIdentity::recorded_in(*tuning.adapter_files))) {
    const BaseIdentity* known = same_base != nullptr ? same_base->known_identity() : nullptr;
    comm::Communicator& ranks = *(options.trainers ? options.trainers : options.parallelism.group);
    base_identity_ = known != nullptr ? *known : identify_base(options.name, ranks);
  }
  if (options.adapter) {
    nn::warn_of_unknown_keys(*parameters().lora());
    overlay(*options.adapter, std::move(tuning.adapter_files));
    if (same_base == nullptr) overlay_auxiliary_files(auxiliary_files_, *options.adapter);
  }
  if (!parameters().packed_base()) return;
  require(parameters().lora().has_value(), "a packed base model cannot be trained itself; use LoRA");
  decoder_.parameters().pack_frozen_base(packing_from_files(*parameters().packed_base()));
}

// A fingerprint reads every weight, so many adapters share one.
const BaseIdentity* Model::known_identity() const {
  for (const auto& other : other_adapters_) {
    if (other->base_identity_) return &*other->base_identity_;
  }
  return base_identity_ ? &*base_identity_ : nullptr;
}

BaseIdentity Model::identify_base(const std::string& name, comm::Communicator& ranks) const {
  std::vector<StoredName> tensors;
  for (const layout::TensorSpec& spec : parameters().specs()) {
    if (nn::is_lora_tensor(spec.name) || (base_config_.tied && spec.name == nn::kHeadName)) continue;
    // An adapter may have given the parameters another prefix.
    tensors.emplace_back(Spelling{base_config_.names.root}.of(spec.name, config_.names),
                         locate_in_base(spec).name);
  }
  return {pinned_name(name, folder_), base_ ? fingerprint_weights(*base_, tensors, ranks) : kRandomWeights,
          fingerprint_settings(config_), parameters().base_quantization()};
}

std::optional<nn::AdapterConfig> Model::adapter_config() const {
  const nn::Adapter* adapter = parameters().adapter();
  if (adapter == nullptr) return std::nullopt;
  using Selection = nn::Adapter::Selection;
  const std::string base = base_identity_ ? base_identity_->name : "";
  const bool is_new = !adapter->names().is_saved();
  if (!config_.storage.is_wrapped) {
    // PEFT would apply "all-linear" and short names in its own way to routers and experts.
    const bool lists_targets = is_new && config_.find<nn::MoeSpec>() != nullptr;
    return adapter->config(base, lists_targets ? Selection::Targets : Selection::AsGiven);
  }
  // A saved adapter's own settings also select whatever it has in the other towers.
  if (!is_new) return nn::AdapterConfig{adapter->lora(), base};
  nn::AdapterConfig config = adapter->config(base, Selection::Everything);
  // For the task CAUSAL_LM, PEFT's auto classes would build a text-only class with other names, or none.
  const Json classes = config_.json.value("architectures", Json());
  if (!classes.empty() && classes[0].get<std::string>().ends_with("ForConditionalGeneration")) {
    config.changes["task_type"] = nullptr;
    config.changes["auto_mapping"] = {{"base_model_class", classes[0]}, {"parent_library", "transformers"}};
  }
  return config;
}

void Model::overlay(const fs::path& saved, std::optional<hub::WeightFiles> opened) {
  const bool adapter = parameters().adapter() != nullptr;
  require(nn::is_adapter(saved) == adapter, saved, " was trained ", adapter ? "without" : "with",
          " LoRA; pass the LoRA flags of that run");
  const std::optional<BaseIdentity> ancestor =
      base_ && !adapter ? BaseIdentity::recorded_in(*base_) : std::nullopt;
  if (!opened) opened.emplace(saved, adapter ? nn::kAdapterStem : "model");
  const hub::WeightFiles& files = (adapter ? adapter_ : resumed_).emplace(std::move(*opened));
  if (!adapter) spelling_ = Spelling::in(&files, config_);
  require(!files.names().empty(), saved, " holds no tensors; save it again");
  if (const auto recorded = BaseIdentity::recorded_in(files); recorded && base_identity_) {
    // Full training may be resumed with one of its own checkpoints as the model, which inherits its base.
    if (ancestor && ancestor->weights == recorded->weights) {
      base_identity_ = {recorded->name, recorded->weights, base_identity_->settings};
    }
    base_identity_->require_same(*recorded, saved);
  }
  require(!adapter || !config_.tied || !unties({.lora = nn::read_adapter_config(saved).lora}, config_), saved,
          " trains a tied embedding or head apart from its twin; pass the --adapter of that run");
  std::vector<std::string> copied = check(files, saved);
  if (adapter) tower_tensors_ = std::move(copied);
}

// For a tied embedding or head, returns the other's name, which files may use instead. Otherwise empty.
std::string Model::tied_name(const std::string& name) const {
  const std::string embedding = config_.names.embedding_weight();
  if (!base_config_.tied || (name != embedding && name != nn::kHeadName)) return "";
  return name == embedding ? nn::kHeadName : embedding;
}

Model::Stored Model::locate_in_base(const layout::TensorSpec& spec) const {
  const hub::WeightFiles* files = resumed_ ? &*resumed_ : base_files();
  if (files == nullptr || nn::is_lora_tensor(spec.name)) return {};
  const std::string name = stored_name(*files, spelling_.of(spec.name, config_.names));
  const std::string tied = stored_name(*files, spelling_.of(tied_name(spec.name), config_.names));
  return {files, files->find(name) == nullptr && files->find(tied) != nullptr ? tied : name};
}

// Returns the adapter's parameter that has this one's value, or an empty name. In PEFT, a frozen copy of a
// tied embedding or head replaces the values of both, even if the adapter then changes only one.
std::string Model::name_in_adapter(const std::string& parameter) const {
  if (parameters().in_adapter(parameter)) return parameter;
  const std::string twin = tied_name(parameter);
  return parameters().in_adapter(twin) && !parameters().adapter()->trains_in_full(twin) ? twin : "";
}

Model::Stored Model::locate(const layout::TensorSpec& spec) const {
  const std::string parameter = adapter_ ? name_in_adapter(spec.name) : "";
  if (parameter.empty()) return locate_in_base(spec);
  const std::vector<std::string> names = parameters().adapter()->accepted_names(parameter);
  for (const std::string& name : names) {
    if (adapter_->find(nn::kAdapterPrefix + name) != nullptr) return {&*adapter_, nn::kAdapterPrefix + name};
  }
  return {&*adapter_, nn::kAdapterPrefix + names.front()};
}

std::vector<std::string> Model::check(const hub::WeightFiles& files, const fs::path& folder) const {
  const std::vector<std::string> names = files.names();
  std::set<std::string> unused(names.begin(), names.end());
  for (const layout::TensorSpec& spec : parameters().specs()) {
    const Stored stored = locate(spec);
    if (stored.files != &files) continue;
    const hub::StoredTensor* tensor = files.find(stored.name);
    require(tensor != nullptr, folder, " has no tensor ", stored.name,
            "; its weights do not fit the model's config");
    // A resized embedding or head is read from the adapter, and its shape is checked there.
    const bool may_be_resized = config_.vocabulary_size != base_config_.vocabulary_size &&
                                &files == base_files() && !name_in_adapter(spec.name).empty();
    require(may_be_resized || tensor->shape == spec.whole_shape(), folder, ": ", stored.name, " has shape [",
            join(tensor->shape), "], but the model's config calls for [", join(spec.whole_shape()), "]");
    unused.erase(stored.name);
  }
  if (&files == adapter_files()) return find_tower_tensors(unused, folder);
  std::vector<std::string> copied;
  std::ranges::copy_if(unused, std::back_inserter(copied),
                       [&](const std::string& name) { return spelling_.is_copied(name, config_); });
  for (const std::string& name : copied) unused.erase(name);
  // Files may hold a second copy of a tied embedding under the head's name.
  std::erase_if(unused, [&](const std::string& name) {
    return is_buffer(name) || (config_.tied && name.ends_with(nn::kHeadName));
  });
  if (unused.empty()) return copied;
  log_warning(folder, " holds ", unused.size(), " tensors that the model does not use, such as ",
              *unused.begin());
  return copied;
}

// Any other tensor of the adapter that no parameter reads is an error.
std::vector<std::string> Model::find_tower_tensors(const std::set<std::string>& unused,
                                                   const fs::path& folder) const {
  const nn::Adapter& adapter = *parameters().adapter();
  const Spelling spelling{config_.names.root, nn::module_of(adapter.names().of(nn::kHeadName))};
  const std::string layers = spelling.root + config_.names.layers;
  std::vector<std::string> of_towers;
  for (const std::string& stored : unused) {
    const std::string name = without_adapter_prefix(stored);
    if (adapter.is_repeated(name) || is_buffer(name)) continue;
    const bool may_be_copied = !name.starts_with(spelling.root) || name.starts_with(layers);
    require(name != stored && may_be_copied && spelling.is_copied(name, config_), folder, " holds ", stored,
            ", which these LoRA settings have no place for; use those that it was trained with");
    of_towers.push_back(stored);
  }
  if (of_towers.empty()) return {};
  log_info(folder, " holds ", of_towers.size(), " tensors that the language model does not read, such as ",
           of_towers.front(), ". They are kept, but not trained");
  return of_towers;
}

// A hidden matrix decides, because those make up most of a model and an adapter seldom replaces them.
DType Model::stored_dtype() const {
  const std::vector<layout::TensorSpec> specs = parameters().specs();
  const Stored stored = locate(*std::ranges::find(specs, layout::Role::Matrix, &layout::TensorSpec::role));
  return stored.files == nullptr ? DType::Fp32 : stored.files->unquantized(stored.name).dtype;
}

at::Tensor Model::read(const layout::TensorSpec& spec, layout::Range range) const {
  const std::vector<layout::Range> runs = layout::whole_runs(spec, range);
  const Stored stored = locate(spec);
  if (stored.files != nullptr) return checkpoint::read_runs(*stored.files, stored.name, runs);
  const bool of_adapter = nn::is_lora_tensor(spec.name);
  const at::Tensor derived = of_adapter ? adapter_reader().initial_value(spec.name) : at::Tensor();
  const double deviation =
      of_adapter ? parameters().adapter()->deviation_of(spec.name) : config_.initializer_range;
  ops::Tensors parts;
  for (const layout::Range run : runs) {
    parts.push_back(derived.defined() ? derived.slice(0, run.begin, run.end)
                                      : fill(spec, run, fill_key_.with(spec.name), deviation));
  }
  return at::cat(parts);
}

at::Tensor Model::read_rows(const layout::TensorSpec& spec, layout::Range rows) const {
  return read(spec, nn::elements_of_rows(spec, rows)).view({rows.size(), spec.shape.back()});
}

at::Tensor Model::read_base_rows(const layout::TensorSpec& spec, layout::Range rows) const {
  const auto [files, name] = locate_in_base(spec);
  if (files->find(name)->shape != spec.whole_shape()) return {};
  return checkpoint::read_runs(*files, name, layout::whole_runs(spec, nn::elements_of_rows(spec, rows)))
      .view({rows.size(), spec.shape.back()});
}

}  // namespace shoal::models
