// The methods of Model that prepare it for generation.
#include <ATen/core/grad_mode.h>

#include "shoal/backend/accelerator/device.h"
#include "shoal/models/adapter_reader.h"
#include "shoal/models/model.h"

namespace shoal::models {
namespace {

bool is_table(const layout::TensorSpec& spec) { return spec.role == layout::Role::Embedding; }

}  // namespace

nn::AdapterId Model::add_adapter(const fs::path& folder) {
  require_separable();
  const ModelOptions options{.name = options_.name, .adapter = folder, .parallelism = options_.parallelism};
  std::unique_ptr<const Model> adapted(new Model(options, Tuning(options), this));
  adapted->require_separable();
  drop_packed();
  other_adapters_.push_back(std::move(adapted));
  return std::ssize(other_adapters_);
}

void Model::require_separable() const {
  if (parameters().adapter() == nullptr) return;
  const std::string& shared = parameters().adapter()->shared_change(/*in_training=*/false);
  require(shared.empty(), "the adapter ", options_.adapter.value_or(folder_), " changes ", shared,
          ", which all rows share; use it on its own as --model, or merge it with `shoal export`");
}

void Model::check_adapter(nn::AdapterId adapter) const {
  require(adapter >= nn::kNoAdapter && adapter <= std::ssize(other_adapters_), "the model has no adapter ",
          adapter, "; the last is ", other_adapters_.size());
  if (adapter != nn::kOwnAdapter) require_separable();
}

// Returns this model's name for a parameter of another over the same base. Each has its adapter's prefix.
std::string Model::name_of_parameter(const std::string& name, const Model& in) const {
  return Spelling{config_.names.root}.of(name, in.config_.names);
}

void Model::require_common_base(const nn::PackedFormat& format) const {
  if (other_adapters_.empty()) return;
  for (const layout::TensorSpec& spec : parameters().specs()) {
    if (nn::is_lora_tensor(spec.name)) continue;
    const auto is_quantized = [&](const Model& model) {
      const nn::PackedFormat own =
          model.parameters().format_of(model.name_of_parameter(spec.name, *this), format);
      return nn::format_for(spec, own).quant_config.has_value();
    };
    for (const auto& other : other_adapters_) {
      require(is_quantized(*other) == is_quantized(*this), "the adapter ", *other->adapter_folder(),
              " needs ", spec.name, is_quantized(*this) ? " unquantized" : " quantized",
              ", unlike --model; use it on its own as --model, or pass --quantize none");
    }
  }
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

// `adapted` is this model or one of its other adapters, and `read` reads its tensors. DoRA's norms are those
// of the base that the adapter learned with, so they may be read from this model's packed weight. That is
// packed before its update.
AdapterReader Model::update_reader(const Model& adapted, const nn::PackedFormat& format,
                                   nn::RowReader read) const {
  const nn::ParameterTable& table = adapted.parameters();
  if (!table.packed_base() && !(table.saved_quantization() && format.quantization))
    return {table, std::move(read)};
  return {
      table, [&adapted, read = std::move(read), this](const layout::TensorSpec& spec, layout::Range rows) {
        const at::Tensor packed = is_table(spec)
                                      ? at::Tensor()
                                      : parameters().packed_rows(name_of_parameter(spec.name, adapted), rows);
        return packed.defined() ? packed : read(spec, rows);
      }};
}

// An adapter's update to a linear layer or to experts is computed separately. That to an embedding or head is
// merged into its rows.
nn::Packing Model::packing_from(const nn::PackedFormat& format,
                                const AdapterReader::RowReader& read_own) const {
  const auto readers = std::make_shared<std::vector<AdapterReader>>();
  readers->push_back(update_reader(*this, format, read_own));
  for (const auto& other : other_adapters_)
    readers->push_back(update_reader(*other, format, std::bind_front(&Model::read_rows, other.get())));
  return {.format = format,
          .read_rows =
              [=](const layout::TensorSpec& spec, layout::Range rows) {
                return is_table(spec) ? readers->front().merged_rows(spec, rows) : read_own(spec, rows);
              },
          .dtype_of = [=, this](const layout::TensorSpec& spec) { return packed_dtype(spec, format.dtype); },
          .read_update =
              [=, this](layout::TensorSpec spec, int64_t index, nn::AdapterId adapter) {
                if (adapter != nn::kOwnAdapter)
                  spec.name = other_adapters_[adapter - 1]->name_of_parameter(spec.name, *this);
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
