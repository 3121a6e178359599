#include "shoal/nn/parameter_table.h"

#include <fnmatch.h>

#include <algorithm>

#include "shoal/core/error.h"

namespace shoal::nn {
namespace {

// Returns whether `accepts` holds for any selector, and adds those for which it does to `used`.
template <typename Accepts>
bool select(const std::vector<std::string>& selectors, std::set<std::string>& used, const Accepts& accepts) {
  bool any = false;
  for (const std::string& selector : selectors) {
    if (!accepts(selector)) continue;
    used.insert(selector);
    any = true;
  }
  return any;
}

}  // namespace

void ParameterTable::begin_unit(std::string name) {
  units_.push_back({std::move(name)});
  unit_weights_.emplace_back();
}

ops::Parameter& ParameterTable::add(layout::TensorSpec spec, const std::string& alias) {
  bool adapter = is_lora_tensor(spec.name);
  bool frozen = false;
  for (const std::string& name : {spec.name, alias}) {
    if (name.empty()) continue;
    adapter |= is_module_to_save(name);
    frozen |= is_frozen(name);
  }
  if (adapter || tuning_.replaced.contains(spec.name)) adapter_names_.insert(spec.name);
  if (in_adapter(spec.name) && !is_lora_tensor(spec.name)) shared_change_ = spec.name;
  spec.trainable &= !frozen && (adapter || !lora());
  ops::Parameter& parameter = parameters_.emplace_back(plan_.apply(std::move(spec), rank_));
  units_.back().parameters.push_back(&parameter);
  by_name_[parameter.spec().name] = &parameter;
  return parameter;
}

const Weight& ParameterTable::add_weight(std::vector<Weight::Part> parts, int64_t experts) {
  // The adapter's tensors stay dense, because they are trained or at least saved.
  const auto is_base = [&](const Weight::Part& part) {
    return std::ranges::none_of(part, [&](const auto* matrix) { return in_adapter(matrix->spec().name); });
  };
  std::optional<DType> packed_only;
  if (packed_base() && lora() && std::ranges::all_of(parts, is_base)) {
    packed_only = packed_base()->dtype;
    for (const Weight::Part& part : parts) {
      for (ops::Parameter* matrix : part) std::erase(units_.back().parameters, matrix);
    }
  }
  return unit_weights_.back().weights.emplace_back(std::move(parts), experts, packed_only);
}

const Vector& ParameterTable::add_vector(std::vector<ops::Parameter*> parts) {
  return unit_weights_.back().vectors.emplace_back(std::move(parts));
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
    weight.pack_base(packing);
    weight.pack_adapters(packing);
  }
}

void ParameterTable::drop_packed() {
  for (UnitWeights& unit : unit_weights_) {
    for (Vector& vector : unit.vectors) vector.drop_packed();
    for (Weight& weight : unit.weights) weight.drop_packed();
  }
}

void ParameterTable::require_separable_adapter() const {
  require(shared_change_.empty(), "the adapter changes ", shared_change_,
          ", which all rows share; use it on its own, or merge it with `shoal export`");
}

const layout::TensorSpec* ParameterTable::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &found->second->spec();
}

std::optional<LoraFactors> ParameterTable::add_lora(const std::string& module, int64_t inputs,
                                                    int64_t outputs) {
  if (!adapts(module, /*is_embedding_or_head=*/false)) return std::nullopt;
  if (lora()->saved && lora()->saved->has_lora_bias())
    add({module + kLoraBias, {outputs}, layout::Role::Vector});
  return add_factors(module, inputs, outputs, /*of_embedding=*/false);
}

void ParameterTable::add_embedding_lora(const std::string& weight) {
  const std::string module = module_of(weight);
  if (!adapts(module, /*is_embedding_or_head=*/true)) return;
  const std::vector<int64_t> shape = find(weight)->whole_shape();
  shared_change_ = weight;
  const bool is_embedding = weight != kHeadName;
  add_factors(module, shape[is_embedding ? 0 : 1], shape[is_embedding ? 1 : 0], is_embedding);
}

void ParameterTable::add_token_rows(const std::string& weight, bool is_input_embedding) {
  if (!lora() || !lora()->saved) return;
  const std::vector<int64_t> ids = lora()->saved->trainable_tokens(module_of(weight), is_input_embedding);
  if (ids.empty()) return;
  const std::vector<int64_t> shape = find(weight)->whole_shape();
  if (std::ranges::min(ids) < 0 || std::ranges::max(ids) >= shape[0]) {
    lora()->saved->file().refuse("trainable_token_indices",
                                 concat("the base model has ", shape[0], " tokens"));
  }
  shared_change_ = weight;
  add({module_of(weight) + kTokenRows, {std::ssize(ids), shape[1]}});
}

LoraFactors ParameterTable::add_factors(const std::string& module, int64_t inputs, int64_t outputs,
                                        bool of_embedding) {
  using layout::Fill, layout::Role;
  const int64_t rank = lora()->rank_of(module);
  if (lora()->saved && lora()->saved->uses_dora()) add({module + kDoraMagnitude, {outputs}, Role::Vector});
  return {
      &add({module + (of_embedding ? kEmbeddingDown : kLoraDown),
            {rank, inputs},
            Role::Matrix,
            Fill::UniformByInputs}),
      &add({module + (of_embedding ? kEmbeddingUp : kLoraUp), {outputs, rank}, Role::Matrix, Fill::Zeros}),
      lora()->scale_of(module)};
}

bool ParameterTable::adapts(const std::string& module, bool is_embedding_or_head) {
  if (!lora() || is_module_to_save(module + ".weight")) return false;
  if (lora()->saved) return lora()->saved->targets(module, is_embedding_or_head);
  return !is_embedding_or_head &&
         (lora()->targets.empty() || select(lora()->targets, used_targets_, [&](const std::string& target) {
            return names_module(target, module);
          }));
}

bool ParameterTable::is_module_to_save(const std::string& name) {
  return lora() && select(lora()->modules_to_save, used_modules_to_save_, [&](const std::string& selector) {
           const std::optional<std::string> module = enclosing_module(selector, name);
           // Only older PEFT releases match a partial name. The saved tensors show whether this one did.
           if (!module || (lora()->saved && *module != selector && !tuning_.replaced.contains(name)))
             return false;
           saved_modules_.insert(*module);
           return true;
         });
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
  // PEFT lets a saved adapter name modules that the model lacks, so its tensors are checked instead.
  const Lora selection = lora() && !lora()->saved ? *lora() : Lora();
  for (const std::string& target : selection.targets) {
    require(used_targets_.contains(target), "the LoRA target \"", target,
            "\" is not a linear layer of the blocks, such as q_proj; --lora-train-full trains other modules");
  }
  for (const std::string& module : selection.modules_to_save) {
    require(used_modules_to_save_.contains(module), "there is no module \"", module,
            "\" to train in full; name one such as lm_head or input_layernorm");
  }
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
