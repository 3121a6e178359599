#include "shoal/nn/parameter_table.h"

#include <fnmatch.h>

#include <algorithm>

#include "shoal/core/error.h"

namespace shoal::nn {

ParameterTable::ParameterTable(TuningOptions tuning, TensorParallel tensor_parallel, std::string first_unit,
                               std::string model_type)
    : tuning_(std::move(tuning)),
      group_(std::move(tensor_parallel.group)),
      plan_(std::move(tensor_parallel.plan)),
      rank_(tensor_parallel.rank) {
  begin_unit(std::move(first_unit));
  if (!lora()) return;
  adapter_.emplace(*lora(), PeftNames(std::move(model_type), tuning_.saved_adapter),
                   std::bind_front(&ParameterTable::declare, this));
}

void ParameterTable::begin_unit(std::string name) {
  units_.push_back({std::move(name)});
  unit_weights_.emplace_back();
}

ops::Parameter& ParameterTable::add(layout::TensorSpec spec, const std::string& alias) {
  if (adapter_) spec.trainable &= adapter_->add_base(spec.name, alias);
  if (!alias.empty()) spec.trainable &= !is_frozen(alias);
  return declare(plan_.apply(std::move(spec), rank_));
}

ops::Parameter& ParameterTable::declare(layout::TensorSpec spec) {
  spec.trainable &= !is_frozen(spec.name);
  ops::Parameter& parameter = parameters_.emplace_back(std::move(spec));
  units_.back().parameters.push_back(&parameter);
  by_name_[parameter.spec().name] = &parameter;
  return parameter;
}

// The adapter's tensors stay dense, because they are trained or at least saved. So do the tables into which
// generation merges the adapter.
bool ParameterTable::may_be_packed_only(const ops::Parameter* matrix) const {
  const std::string& name = matrix->spec().name;
  return !adapter_ || (!in_adapter(name) && !adapter_->changes_table(name));
}

const Weight& ParameterTable::add_weight(std::vector<Weight::Part> parts, int64_t experts,
                                         std::optional<AbsorbedWeight::HeadSizes> absorbed) {
  const auto is_base = [&](const Weight::Part& part) {
    return std::ranges::all_of(part, std::bind_front(&ParameterTable::may_be_packed_only, this));
  };
  // Generation multiplies by an absorbed weight's transpose, so it could not share training's codes.
  const bool is_frozen_base = !absorbed && std::ranges::all_of(parts, is_base);
  std::optional<DType> packed_only;
  if (is_frozen_base && lora() && packed_base()) packed_only = packed_base()->dtype;
  Weight& weight =
      unit_weights_.back().weights.emplace_back(std::move(parts), experts, packed_only, adapter());
  if (absorbed) weight.absorb(*absorbed);
  if (!is_frozen_base) return weight;
  for (size_t part = 0; part < weight.parts().size(); ++part) {
    for (ops::Parameter* matrix : weight.parts()[part]) {
      frozen_base_[matrix->spec().name] = {&weight, part};
      if (packed_only) std::erase(units_.back().parameters, matrix);
    }
  }
  return weight;
}

at::Tensor ParameterTable::packed_rows(const std::string& name, layout::Range rows) const {
  const auto found = frozen_base_.find(name);
  if (found == frozen_base_.end()) return {};
  const auto [weight, part] = found->second;
  return weight->packed_rows(part, rows);
}

PackedFormat ParameterTable::format_of(const std::string& name, const PackedFormat& format) const {
  const bool stays_dense = (packed_base() || saved_quantization()) && !frozen_base_.contains(name);
  return stays_dense ? PackedFormat{format.dtype, std::nullopt, format.rounds_inputs} : format;
}

const Vector& ParameterTable::add_vector(std::vector<ops::Parameter*> parts, float packed_offset) {
  return unit_weights_.back().vectors.emplace_back(std::move(parts), packed_offset);
}

void ParameterTable::pack_frozen_base(const Packing& packing) {
  for (UnitWeights& unit : unit_weights_) {
    for (Weight& weight : unit.weights) {
      if (weight.is_packed_only()) weight.pack_base(packing);
    }
  }
}

void ParameterTable::pack_unit(size_t unit, const Packing& packing) {
  for (Vector& vector : unit_weights_[unit].vectors) vector.pack(packing);
  for (Weight& weight : unit_weights_[unit].weights) {
    Packing own = packing;
    own.format = format_of(weight.spec().name, packing.format);
    weight.pack_base(own);
    weight.pack_adapters(packing);
  }
}

void ParameterTable::drop_packed() {
  for (UnitWeights& unit : unit_weights_) {
    for (Vector& vector : unit.vectors) vector.drop_packed();
    for (Weight& weight : unit.weights) weight.drop_packed();
  }
}

const layout::TensorSpec* ParameterTable::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &found->second->spec();
}

bool ParameterTable::is_frozen(const std::string& name) {
  return select(tuning_.freeze, used_globs_,
                [&](const std::string& glob) { return ::fnmatch(glob.c_str(), name.c_str(), 0) == 0; });
}

void ParameterTable::check_selection() const {
  for (const std::string& glob : tuning_.freeze) {
    require(used_globs_.contains(glob), "--freeze '", glob,
            "' matches no parameter; a glob must match a whole name, such as ",
            parameters_.back().spec().name);
  }
  if (adapter_) adapter_->check_selection();
  require(tuning_.freeze.empty() || std::any_of(parameters_.begin(), parameters_.end(),
                                                [](const auto& parameter) { return parameter.trainable(); }),
          "--freeze leaves nothing to train; narrow it");
}

std::vector<layout::TensorSpec> ParameterTable::specs() const {
  std::vector<layout::TensorSpec> specs;
  specs.reserve(parameters_.size());
  for (const ops::Parameter& parameter : parameters_) specs.push_back(parameter.spec());
  return specs;
}

}  // namespace shoal::nn
