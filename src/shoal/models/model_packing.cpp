// The methods of Model that prepare it for generation.
#include <ATen/core/grad_mode.h>

#include "shoal/backend/accelerator/device.h"
#include "shoal/models/adapter_reader.h"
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
  if (adapter != nn::kOwnAdapter && parameters().adapter() != nullptr)
    parameters().adapter()->require_separable();
}

DType Model::packed_dtype(const layout::TensorSpec& spec, DType dtype) const {
  if (spec.keeps_fp32 || nn::is_lora_tensor(spec.name)) return DType::Fp32;
  if (parameters().adapter() != nullptr && parameters().adapter()->changes_table(spec.name))
    return DType::Fp32;
  const bool is_stored_otherwise =
      adapter_ && !name_in_adapter(spec.name).empty() && adapter_->find(locate(spec).name)->dtype != dtype;
  return is_stored_otherwise ? DType::Fp32 : dtype;
}

int64_t Model::packed_bytes(const nn::PackedFormat& format) const {
  int64_t bytes = 0;
  for (const layout::TensorSpec& spec : parameters().specs()) {
    const nn::PackedFormat own{packed_dtype(spec, format.dtype),
                               nn::is_lora_tensor(spec.name) ? std::nullopt : format.quantization};
    bytes += nn::packed_bytes(spec, parameters().format_of(spec.name, own));
  }
  for (const auto& other : other_adapters_) {
    for (const layout::TensorSpec& spec : other->parameters().specs())
      bytes += nn::is_lora_tensor(spec.name) ? nn::packed_bytes(spec, {DType::Fp32}) : 0;
  }
  return bytes;
}

nn::RowReader Model::rounding_reader(std::optional<Quantization> kind) const {
  return [this, kind](const layout::TensorSpec& spec, layout::Range rows) {
    const nn::RowReader as_stored = std::bind_front(&Model::read_rows, this);
    const ops::WeightFormat format =
        nn::format_for(spec, parameters().format_of(spec.name, {DType::Fp32, kind}));
    return format.quant_config ? nn::read_rounded_rows(spec, rows, format, as_stored) : as_stored(spec, rows);
  };
}

AdapterReader Model::adapter_reader() const {
  return {parameters(), rounding_reader(parameters().base_quantization())};
}

// An adapter's update to a linear layer or to experts is computed separately. That to an embedding or head is
// merged into its rows.
nn::Packing Model::packing_from(const nn::PackedFormat& format,
                                const AdapterReader::RowReader& read_own) const {
  const auto is_table = [](const layout::TensorSpec& spec) { return spec.role == layout::Role::Embedding; };
  // DoRA's norms are those of the base that the adapter learned with. A weight is packed before its update.
  const bool learned_packed =
      parameters().packed_base() || (parameters().saved_quantization() && format.quantization);
  const auto readers = std::make_shared<std::vector<AdapterReader>>();
  readers->emplace_back(parameters(), [=, this](const layout::TensorSpec& spec, layout::Range rows) {
    const at::Tensor packed =
        learned_packed && !is_table(spec) ? parameters().packed_rows(spec.name, rows) : at::Tensor();
    return packed.defined() ? packed : read_own(spec, rows);
  });
  for (const auto& other : other_adapters_) readers->push_back(other->adapter_reader());
  return {.format = format,
          .read_rows =
              [=](const layout::TensorSpec& spec, layout::Range rows) {
                return is_table(spec) ? readers->front().merged_rows(spec, rows) : read_own(spec, rows);
              },
          .dtype_of = [=, this](const layout::TensorSpec& spec) { return packed_dtype(spec, format.dtype); },
          .read_update =
              [=](const layout::TensorSpec& spec, int64_t index, nn::AdapterId adapter) {
                return is_table(spec) ? std::nullopt : (*readers)[adapter].update(spec, index);
              },
          .adapters = std::ssize(*readers)};
}

nn::Packing Model::packing_from_files(const nn::PackedFormat& format) const {
  nn::Packing packing = packing_from(format, std::bind_front(&Model::read_rows, this));
  packing.compresses = true;
  packing.reads_any_shard = true;
  return packing;
}

void Model::pack(const nn::PackedFormat& format) {
  pack(packing_from_files(format), [](size_t /*unit*/, const std::function<void()>& work) { work(); });
}

void Model::pack_trained(const nn::PackedFormat& format, const UnitRunner& with_unit) {
  const auto value = [this](const std::string& name) { return parameters().at(name).value().detach(); };
  nn::Packing packing = packing_from(format, [&](const layout::TensorSpec& spec, layout::Range rows) {
    return value(spec.name).view({-1, spec.shape.back()}).slice(0, rows.begin, rows.end);
  });
  packing.dtype_of = [&](const layout::TensorSpec& spec) {
    const bool would_round =
        parameters().in_adapter(spec.name) && accelerator::dtype_of(value(spec.name)) != format.dtype;
    return would_round ? DType::Fp32 : packed_dtype(spec, format.dtype);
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
