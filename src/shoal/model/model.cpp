#include "shoal/model/model.h"

#include <set>

#include "shoal/base/log.h"
#include "shoal/base/parallel.h"
#include "shoal/base/strings.h"
#include "shoal/checkpoint/tensor_file.h"
#include "shoal/hub/resolve.h"
#include "shoal/layout/shares.h"
#include "shoal/model/outline.h"
#include "shoal/ops/matmul.h"

namespace shoal::model {
namespace {

// The config comes first, so that an unsupported model is refused before its weights are downloaded.
fs::path fetch(const ModelOptions& options) {
  fs::path folder = fetch_metadata(options.name);
  return options.random_weights ? folder : hub::resolve_model(options.name, hub::Needs::Weights);
}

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

// A file that was saved without the head lacks the first part of every name, as GPT-2's and OPT's do.
std::string stored_name(const hub::WeightFiles& files, const std::string& name) {
  const std::string bare = name.substr(name.find('.') + 1);
  return files.find(name) == nullptr && files.find(bare) != nullptr ? bare : name;
}

// Constants that older versions of transformers saved among the weights.
bool is_buffer(const std::string& name) {
  return name.ends_with("rotary_emb.inv_freq") || name.ends_with(".attn.bias") ||
         name.ends_with(".attn.masked_bias");
}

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

// transformers 5 can also save experts as it holds them.
void follow_stacked_experts(const hub::WeightFiles& files, Names& names) {
  const auto is_stack = [](const std::string& name) { return name.ends_with(".experts.gate_up_proj"); };
  const std::vector<std::string> stored = files.names();
  const auto stack = std::ranges::find_if(stored, is_stack);
  if (stack == stored.end()) return;
  const bool in_mlp = stack->ends_with(".mlp.experts.gate_up_proj");
  names.experts = {.router = in_mlp ? "mlp.gate" : "block_sparse_moe.router",
                   .module = in_mlp ? "mlp.experts." : "block_sparse_moe.experts.",
                   .each = {{"gate_up_proj"}, "down_proj"},
                   .stacked = true};
}

ModelConfig read_config(const fs::path& folder, const std::optional<hub::WeightFiles>& files) {
  ModelConfig config = read_model_config(folder);
  if (!files) return config;
  follow_stacked_experts(*files, config.names);
  if (config.tied &&
      holds_different_values(*files, kHeadName, stored_name(*files, config.names.embedding_weight()))) {
    log_warning(folder, " ties ", kHeadName,
                " to the embedding but stores different values; as in transformers, they stay apart");
    config.tied = false;
  }
  return config;
}

Splitting plan_splitting(const ModelConfig& config, const Parallelism& parallelism) {
  return {parallelism.group, plan_split(config, parallelism.group->size(), parallelism.rules)};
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

Model::Model(const ModelOptions& options)
    : name_(fs::is_directory(options.name) ? fs::canonical(options.name).string() : options.name),
      folder_(fetch(options)),
      base_(open_base(folder_, options.random_weights)),
      config_(read_config(folder_, base_)),
      decoder_(config_, settle_tuning(options), plan_splitting(config_, options.parallelism)),
      companions_(read_companions(folder_)),
      fill_key_(RandomKey(options.seed).with("weights")) {
  require(base_ || !parameters().lora(),
          "LoRA needs a trained base model; an adapter for random weights is of no use");
  if (base_) check(*base_, folder_);
  fingerprint_ = sample_checksum();
  if (!options.adapter) return;
  overlay(*options.adapter);
  for (auto& [name, contents] : read_companions(*options.adapter)) companions_[name] = std::move(contents);
}

uint64_t Model::sample_checksum() const {
  LargeJson config = config_.json;  // Sorts the keys.
  for (const char* incidental : {"dtype", "torch_dtype", "transformers_version", "_name_or_path"}) {
    config.erase(incidental);
  }
  const std::string settings = config.dump();
  checkpoint::Checksum checksum;
  checksum.add(std::as_bytes(std::span(settings)));
  for (const layout::TensorSpec& spec : parameters().specs()) {
    if (is_lora_factor(spec.name)) continue;
    const std::string heading = spec.name + join(spec.whole_shape());
    const layout::Range start{0, std::min<int64_t>(spec.whole_elements(), 256)};
    const at::Tensor values = read_runs(spec, {&start, 1}).to(at::kFloat);
    checksum.add(std::as_bytes(std::span(heading)));
    checksum.add(std::as_bytes(std::span(values.data_ptr<float>(), values.numel())));
  }
  return checksum.value();
}

std::optional<AdapterConfig> Model::adapter_config() const {
  if (!parameters().lora()) return std::nullopt;
  Lora lora = *parameters().lora();
  // PEFT takes "all-linear" and short names to include routers and routed experts, which are not adapted
  // here.
  if (config_.experts.count > 0) {
    lora.targets.clear();
    for (const layout::TensorSpec& spec : parameters().specs()) {
      if (spec.name.ends_with(kLoraUp)) lora.targets.push_back(spec.name.substr(0, spec.name.rfind(kLoraUp)));
    }
  }
  return AdapterConfig{lora, name_,
                       config_.tied && parameters().in_adapter(config_.names.embedding_weight())};
}

void Model::overlay(const fs::path& saved) {
  const std::optional<AdapterConfig> adapter = adapter_config();
  require(is_adapter(saved) == adapter.has_value(), saved, " was trained ", adapter ? "without" : "with",
          " LoRA; pass the LoRA flags of that run");
  require(!adapter || !adapter->keeps_tie || read_adapter_config(saved).keeps_tie, saved,
          " trains a tied embedding or head apart from its twin, which is not supported; merge it with PEFT");
  check(adapter ? adapter_.emplace(saved, kAdapterStem) : base_.emplace(saved), saved);
}

Model::Stored Model::locate(const layout::TensorSpec& spec) const {
  const bool adapted = parameters().in_adapter(spec.name);
  const std::optional<hub::WeightFiles>& files =
      is_lora_factor(spec.name) || (adapted && adapter_) ? adapter_ : base_;
  if (!files) return {};
  const std::string prefix = &files == &adapter_ ? kAdapterPrefix : "";
  const std::string name = stored_name(*files, prefix + spec.name);
  // A tied pair may be stored under either name.
  const bool as_head = config_.tied && spec.name == config_.names.embedding_weight() &&
                       files->find(name) == nullptr && files->find(prefix + kHeadName) != nullptr;
  return {&*files, as_head ? prefix + kHeadName : name};
}

void Model::check(const hub::WeightFiles& files, const fs::path& folder) const {
  const std::vector<std::string> names = files.names();
  std::set<std::string> unused(names.begin(), names.end());
  for (const layout::TensorSpec& spec : parameters().specs()) {
    const Stored stored = locate(spec);
    if (stored.files != &files) continue;
    const hub::StoredTensor* tensor = files.find(stored.name);
    require(tensor != nullptr, folder, " has no tensor ", stored.name,
            "; its weights do not fit the model's config");
    require(tensor->shape == spec.whole_shape(), folder, ": ", stored.name, " has shape [",
            join(tensor->shape), "], but the model's config calls for [", join(spec.whole_shape()), "]");
    unused.erase(stored.name);
  }
  std::erase_if(unused, [&](const std::string& name) {
    return is_buffer(name) || (config_.tied && name.ends_with(kHeadName));
  });
  if (unused.empty()) return;
  require(&files != (adapter_ ? &*adapter_ : nullptr), folder, " holds ", *unused.begin(),
          ", which these LoRA settings have no place for; use those that it was trained with");
  log_warning(folder, " holds ", unused.size(), " tensors that the model does not use, such as ",
              *unused.begin());
}

at::Tensor Model::read(const layout::TensorSpec& spec, layout::Range range) const {
  return read_runs(spec, layout::whole_runs(spec, range));
}

at::Tensor Model::read_runs(const layout::TensorSpec& spec, std::span<const layout::Range> runs) const {
  const Stored stored = locate(spec);
  if (stored.files != nullptr) return checkpoint::read_runs(*stored.files, stored.name, runs);
  ops::Tensors parts;
  for (const layout::Range run : runs) {
    parts.push_back(fill(spec, run, fill_key_.with(spec.name), config_.initializer_range));
  }
  return at::cat(parts);
}

at::Tensor Model::read_merged(const layout::TensorSpec& spec, layout::Range rows) const {
  const int64_t width = spec.shape.back();
  at::Tensor values = read(spec, {rows.begin * width, rows.end * width}).view({rows.size(), width});
  const std::string module = spec.name.substr(0, spec.name.rfind('.'));
  if (spec.role != layout::Role::Matrix || parameters().find(module + kLoraUp) == nullptr) return values;
  const auto factor = [&](const char* suffix) {
    const layout::TensorSpec& whole = *parameters().find(module + suffix);
    return read(whole, {0, whole.elements()}).view(whole.shape);
  };
  const at::Tensor left = spec.transposed ? factor(kLoraDown).t() : factor(kLoraUp);
  const at::Tensor right = spec.transposed ? factor(kLoraUp).t() : factor(kLoraDown);
  values = values.to(at::kFloat);
  ops::matmul_into(values, left.narrow(0, rows.begin, rows.size()), right,
                   {.accumulate = true, .scale = static_cast<float>(parameters().lora()->scale())});
  return values;
}

void Model::pack(DType dtype, std::optional<Quantization> quantization) {
  decoder_.pack(
      {dtype, [this](const layout::TensorSpec& spec, layout::Range rows) { return read_merged(spec, rows); },
       quantization});
}

}  // namespace shoal::model
