// The methods of Model that prepare it for generation.
#include <ATen/core/grad_mode.h>

#include "shoal/backend/accelerator/device.h"
#include "shoal/models/adapted_tensor.h"
#include "shoal/models/model.h"

namespace shoal::models {

nn::AdapterId Model::add_adapter(const fs::path& folder) {
  check_adapter(nn::kNoAdapter);
  auto adapted = std::make_unique<const Model>(
      ModelOptions{.name = options_.name, .adapter = folder, .parallelism = options_.parallelism});
  adapted->check_adapter(nn::kNoAdapter);
  drop_packed();
  other_adapters_.push_back(std::move(adapted));
  return std::ssize(other_adapters_);
}

void Model::check_adapter(nn::AdapterId adapter) const {
  require(adapter >= nn::kNoAdapter && adapter <= std::ssize(other_adapters_), "the model has no adapter ",
          adapter, "; the last is ", other_adapters_.size());
  if (adapter == nn::kOwnAdapter) return;
  parameters().require_separable_adapter();
  require(!expert_lora_ || expert_lora_->empty(),
          "the adapter changes the experts, which all rows share; use it on its own, or merge it with `shoal "
          "export`");
}

DType Model::packed_dtype(const layout::TensorSpec& spec, DType dtype) const {
  if (spec.keeps_fp32 || nn::is_lora_tensor(spec.name)) return DType::Fp32;
  if (!adapter_) return dtype;
  const auto has = [&](const char* suffix) { return parameters().has_lora(spec.name, suffix); };
  const bool is_merged =
      expert_lora(spec) != nullptr || (spec.role == layout::Role::Embedding &&
                                       (has(nn::kEmbeddingUp) || has(nn::kLoraUp) || has(nn::kTokenRows)));
  const bool is_stored_otherwise =
      parameters().in_adapter(spec.name) && adapter_->find(locate(spec).name)->dtype != dtype;
  return is_merged || is_stored_otherwise ? DType::Fp32 : dtype;
}

int64_t Model::packed_bytes(const nn::PackedFormat& format) const {
  int64_t bytes = 0;
  for (const layout::TensorSpec& spec : parameters().specs()) {
    bytes += nn::packed_bytes(spec, {packed_dtype(spec, format.dtype),
                                     nn::is_lora_tensor(spec.name) ? std::nullopt : format.quantization});
  }
  for (const auto& other : other_adapters_) {
    for (const layout::TensorSpec& spec : other->parameters().specs())
      bytes += nn::is_lora_tensor(spec.name) ? nn::packed_bytes(spec, {DType::Fp32}) : 0;
  }
  return bytes;
}

// Linear layers compute an adapter's update separately. Embeddings, routers and routed experts cannot, so
// their updates are merged into the rows.
nn::Packing Model::packing_from_files(const nn::PackedFormat& format) const {
  require(!format.quantization || !expert_lora_ || expert_lora_->empty(),
          "--quantize would round away the adapter's change to the experts; drop it");
  const auto is_merged = [this](const layout::TensorSpec& spec) {
    return spec.role == layout::Role::Embedding || expert_lora(spec) != nullptr;
  };
  // A tensor is read in many chunks, and its factors only once.
  const auto merged = std::make_shared<std::optional<AdaptedTensor>>();
  return {.format = format,
          .read_rows =
              [=, this](const layout::TensorSpec& spec, layout::Range rows) {
                if (!is_merged(spec)) return read_rows(spec, rows);
                if (!*merged || &(*merged)->spec() != &spec) merged->emplace(*this, spec);
                return (*merged)->merged_rows(rows);
              },
          .dtype_of = [=, this](const layout::TensorSpec& spec) { return packed_dtype(spec, format.dtype); },
          .read_update = [=, this](const layout::TensorSpec& spec,
                                   nn::AdapterId adapter) -> std::optional<nn::LoraUpdate> {
            if (is_merged(spec)) return std::nullopt;
            return AdaptedTensor(adapter == nn::kOwnAdapter ? *this : *other_adapters_[adapter - 1], spec)
                .update();
          },
          .adapters = 1 + std::ssize(other_adapters_)};
}

void Model::pack(const nn::PackedFormat& format) {
  pack(packing_from_files(format), [](size_t /*unit*/, const std::function<void()>& work) { work(); });
}

void Model::pack_trained(const nn::PackedFormat& format, const UnitRunner& with_unit) {
  // An adapter that can be trained is plain LoRA on linear layers, so nothing has to be merged.
  if (const auto& lora = parameters().lora(); lora && lora->saved)
    lora->saved->require_trainable({nn::module_of(config_.names.embedding_weight()), nn::kHeadModule});
  const auto value = [this](const std::string& name) { return parameters().at(name).value().detach(); };
  const nn::Packing from_files = packing_from_files(format);
  nn::Packing packing = from_files;
  packing.read_rows = [&](const layout::TensorSpec& spec, layout::Range rows) {
    return value(spec.name).view({-1, spec.shape.back()}).slice(0, rows.begin, rows.end);
  };
  packing.dtype_of = [&](const layout::TensorSpec& spec) {
    const bool would_round =
        parameters().in_adapter(spec.name) && accelerator::dtype_of(value(spec.name)) != format.dtype;
    return spec.keeps_fp32 || would_round ? DType::Fp32 : format.dtype;
  };
  packing.read_update = [&](const layout::TensorSpec& spec,
                            nn::AdapterId adapter) -> std::optional<nn::LoraUpdate> {
    if (adapter != nn::kOwnAdapter) return from_files.read_update(spec, adapter);
    const std::string module = nn::module_of(spec.name);
    if (!parameters().has_lora(spec.name, nn::kLoraUp)) return std::nullopt;
    return nn::LoraUpdate{
        .down = value(module + nn::kLoraDown).to(at::kCPU, at::kFloat),
        .up = value(module + nn::kLoraUp).to(at::kCPU, at::kFloat) * parameters().lora()->scale_of(module)};
  };
  pack(packing, with_unit);
}

void Model::pack(const nn::Packing& packing, const UnitRunner& with_unit) {
  ensure(parameters().packed_base().value_or(packing.format) == packing.format,
         "a model with a packed base must generate in the format of that base");
  const at::NoGradGuard no_graph;
  drop_packed();
  for (size_t unit = 0; unit < parameters().units().size(); ++unit) {
    with_unit(unit, [&] { decoder_.parameters().pack_unit(unit, packing); });
  }
  packed_format_ = packing.format;
  ++weight_version_;
}

void Model::drop_packed() {
  decoder_.parameters().drop_packed();
  packed_format_.reset();
}

}  // namespace shoal::models
