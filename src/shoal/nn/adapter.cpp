// The methods of Adapter that choose its targets and declare its tensors.
#include "shoal/nn/adapter.h"

#include <algorithm>
#include <array>

#include "shoal/core/layout/shares.h"
#include "shoal/nn/packing.h"

namespace shoal::nn {
namespace {

// Splits a tensor whose dimension `axis` runs along the weight's inputs, or else along its outputs.
layout::TensorSpec split_like(layout::TensorSpec tensor, int axis, const layout::TensorSpec& weight,
                              bool along_inputs) {
  const layout::Split& split = weight.split;
  const bool cuts_inputs = split.style == layout::Style::Row || split.style == layout::Style::SlicingRow;
  tensor.split = {.style = split.style, .rank = split.rank};
  if (!split.cuts() || cuts_inputs != along_inputs) return tensor;
  tensor.split = split;
  tensor.split.axis = axis;
  tensor.shape[axis] = layout::count_below(split.own(), split.extent);
  return tensor;
}

// One expert's matrix in transformers 5, where the outputs of the `parts` follow each other.
layout::TensorSpec fused_matrix(std::span<const Adapter::Matrices> parts) {
  const layout::TensorSpec& part = parts.front().front()->spec();
  const int64_t count = std::ssize(parts), outputs = output_width(part.unsplit());
  layout::TensorSpec fused{.shape = {count * output_width(part), input_width(part)}, .split = part.split};
  if (!part.split.cuts()) return fused;
  fused.split.axis = part.split.style == layout::Style::Row ? 1 : 0;
  fused.split.extent *= count;
  for (layout::Share& share : fused.split.shares) {
    if (count == 2) share.push_back({outputs + share[0].begin, outputs + share[0].end});
  }
  return fused;
}

}  // namespace

bool Adapter::add_base(const std::string& name, const std::string& alias) {
  if (!alias.empty()) tied_embedding_ = name;
  bool trains = false, has_copy = false;
  for (const std::string& parameter : {name, alias}) {
    if (parameter.empty()) continue;
    const bool is_saved = names_.find_copy(parameter) != nullptr;
    trains |= is_module_to_save(names_.of(parameter), is_saved) || is_module_to_save(parameter, is_saved);
    has_copy |= is_saved && parameter == name;
  }
  if (lora_.config && name.ends_with(".bias")) {
    trains |= lora_.config->trains_bias(factors_.contains(module_of(name) + ".weight"));
  }
  if (!trains && !has_copy) return false;
  copies_.insert(name);
  if (trains) trained_in_full_.insert(name);
  copied_names_.insert(names_.of(name));
  shared_change_ = name;
  return trains;
}

bool Adapter::is_module_to_save(const std::string& name, bool has_copy) {
  return select(lora_.modules_to_save, used_modules_to_save_, [&](const std::string& selector) {
    const std::optional<std::string> module = enclosing_module(selector, name);
    // Only older PEFT releases match a partial name, as the flags do. Saved tensors show whether this one
    // did.
    if (!module || (lora_.config && *module != selector && !has_copy)) return false;
    saved_modules_[name.substr(0, name.find(selector + ".") + selector.size())] = *module;
    return true;
  });
}

bool Adapter::targets_module(const std::string& module, bool is_linear) {
  if (is_module_to_save(module + ".weight", names_.find(module + ".weight") != nullptr)) return false;
  const bool is_listed = select(lora_.targets, used_targets_, [&](const std::string& target) {
    return target == kAllLinear ? is_linear : names_module(target, module);
  });
  if (lora_.config) return lora_.config->targets(module, is_linear);
  return is_listed || (lora_.targets.empty() && is_linear);
}

bool Adapter::targets_parameter(const std::string& parameter) {
  return !is_module_to_save(parameter, /*has_copy=*/false) &&
         select(lora_.target_parameters, used_parameters_,
                [&](const std::string& target) { return names_module(target, parameter); });
}

void Adapter::add_linear(const layout::TensorSpec& weight) {
  const std::string parameter = names_.of(weight.name), module = module_of(parameter);
  const bool is_parameter = !weight.transposed && targets_parameter(parameter);
  if (!is_parameter && !targets_module(module, /*is_linear=*/true)) return;
  factors_[weight.name] = add_factors(weight, {is_parameter ? parameter : module, module, is_parameter});
}

// Routers were linear layers in transformers 4, and most are now modules of their own.
void Adapter::add_router(const layout::TensorSpec& weight) {
  const std::string parameter = names_.of(weight.name), module = module_of(parameter);
  bool is_parameter = targets_parameter(parameter), is_module = false;
  if (names_.is_saved()) {
    is_module = names_.find(module + kLoraDown) != nullptr;
  } else if (names_.router_is_module()) {
    is_module = targets_module(module, /*is_linear=*/lora_.config != nullptr);
  } else if (lora_.config && names_.converts_expert_targets()) {
    is_parameter |= targets_module(module, /*is_linear=*/true);
  }
  if (!is_parameter && !is_module) return;
  factors_[weight.name] = add_factors(weight, {is_parameter ? parameter : module, module, is_parameter});
}

void Adapter::add_table(const layout::TensorSpec& weight) {
  if (input_embedding_.empty()) input_embedding_ = weight.name;
  const std::string module = module_of(names_.of(weight.name));
  bool is_target = targets_module(module, /*is_linear=*/false);
  if (weight.name == tied_embedding_) {
    is_target |= targets_module(module_of(names_.of(kHeadName)), /*is_linear=*/false);
    if (is_target && lora_.uses_dora) {
      lora_.config->file().refuse("ensure_weight_tying",
                                  "DoRA scales an embedding and its head differently; set it to false, or "
                                  "merge a saved adapter with PEFT");
    }
  }
  if (is_target) {
    factors_[weight.name] = add_factors(weight, {module, module});
    shared_change_ = weight.name;
  }
  if (lora_.config) {
    add_token_rows(weight, lora_.config->trainable_tokens(module, weight.name == input_embedding_));
  }
}

void Adapter::add_token_rows(const layout::TensorSpec& weight, const std::vector<int64_t>& ids) {
  if (ids.empty()) return;
  const std::vector<int64_t> shape = weight.whole_shape();
  if (std::ranges::min(ids) < 0 || std::ranges::max(ids) >= shape[0]) {
    lora_.config->file().refuse(kTrainableTokens, concat("the base model has ", shape[0], " tokens"));
  }
  const std::string name = module_of(weight.name) + kTokenRows;
  own_[name] = {module_of(names_.of(weight.name)) + kTokenRows};
  const layout::TensorSpec rows{.name = name,
                                .shape = {std::ssize(ids), shape[1]},
                                .role = layout::Role::Embedding,
                                .split = {.rank = weight.split.rank}};
  token_rows_[weight.name] = {ids, &declare_(rows)};
  shared_change_ = weight.name;
}

void Adapter::add_experts(std::span<const Matrices> gate_up, const Matrices& down, int64_t experts) {
  const std::string module = names_.experts_module(down.front()->spec().name);
  const std::array<std::span<const Matrices>, 2> stacks = {gate_up, {&down, 1}};
  std::array<std::optional<Target>, 2> targets;
  for (size_t i = 0; i < stacks.size(); ++i) {
    // Under transformers 4, PEFT saved a pair of factors for each matrix of each expert.
    bool has_own_pairs = false;
    for (const Matrices& part : stacks[i]) {
      for (const ops::Parameter* matrix : part) {
        const layout::TensorSpec& weight = matrix->spec();
        const std::string own = module_of(weight.name);
        if (weight.shape.size() != 2 || names_.find(own + kLoraDown) == nullptr) continue;
        factors_[weight.name] = add_factors(weight, {own, own});
        plain_only_ = changed_experts_ = weight.name;
        has_own_pairs = true;
      }
    }
    const std::vector<int64_t> shape = fused_matrix(stacks[i]).whole_shape();
    if (!has_own_pairs) targets[i] = stack_target(module, /*is_gate_up=*/i == 0, experts, shape[0], shape[1]);
  }
  // PEFT wraps the module once for each stack, and the first wrapper becomes the base layer of the second.
  if (targets[0] && targets[1] && !names_.is_saved()) targets[0]->module += kBaseLayer;
  for (size_t i = 0; i < stacks.size(); ++i) {
    if (targets[i]) add_stack(*targets[i], stacks[i]);
  }
}

std::optional<Adapter::Target> Adapter::stack_target(const std::string& module, bool is_gate_up,
                                                     int64_t experts, int64_t outputs, int64_t inputs) {
  Target target{module + (is_gate_up ? ".gate_up_proj" : ".down_proj"), module, true, 1, experts};
  if (names_.is_saved()) {
    // The names do not say which stack a pair of factors is for, but their shapes do.
    const int64_t width = experts * lora_.rank_of(target.name);
    for (const std::string& wrapper : {module, module + kBaseLayer}) {
      const std::vector<int64_t>* down = names_.find(wrapper + kLoraDown);
      const std::vector<int64_t>* up = names_.find(wrapper + kLoraUp);
      if (down == nullptr || up == nullptr) continue;
      if (*down != std::vector{width, inputs} || *up != std::vector{outputs, width}) continue;
      target.module = wrapper;
      return target;
    }
  }
  const auto targets_matrix = [&](const char* name, const char* in_mixtral) {
    return lora_.config && !names_.is_saved() && names_.converts_expert_targets() &&
           targets_module(concat(module, ".", names_.is_mixtral() ? in_mixtral : name), /*is_linear=*/true);
  };
  const bool by_module = is_gate_up ? targets_matrix("gate_proj", "w1") : targets_matrix("down_proj", "w2");
  if (is_gate_up && by_module != targets_matrix("up_proj", "w3")) {
    lora_.config->file().refuse("target_modules", concat("the gate and up projections of ", module,
                                                         " are one tensor; target both or neither"));
  }
  if (is_gate_up && by_module) target.fused = 2;
  return targets_parameter(target.name) || by_module ? std::optional(target) : std::nullopt;
}

void Adapter::add_stack(const Target& target, std::span<const Matrices> parts) {
  layout::TensorSpec matrix = fused_matrix(parts);
  matrix.name = target.name + ".weight";
  LoraFactors factors = add_factors(matrix, target);
  for (const Matrices& part : parts) {
    for (factors.first_expert = 0; factors.first_expert < std::ssize(part); ++factors.first_expert) {
      factors_[part[factors.first_expert]->spec().name] = factors;
    }
    factors.first_output += output_width(part.front()->spec());
  }
  changed_experts_ = target.name;
}

LoraFactors Adapter::add_factors(const layout::TensorSpec& weight, const Target& target) {
  using layout::Fill, layout::Role;
  targets_.push_back(target);
  if (target.is_parameter) plain_only_ = target.name;
  const bool of_embedding = weight.role == Role::Embedding && weight.name != kHeadName;
  const int64_t rank = lora_.rank_of(target.name, target.fused), width = target.experts * rank;
  const int64_t inputs = input_width(weight.unsplit()), outputs = output_width(weight.unsplit());
  const auto add = [&](const char* suffix, layout::TensorSpec tensor, int axis, bool along_inputs) {
    tensor.name = module_of(weight.name) + suffix;
    own_[tensor.name] = {target.module + suffix, of_embedding ? 1.0 : 1.0 / static_cast<double>(rank)};
    return &declare_(split_like(std::move(tensor), axis, weight, along_inputs));
  };

  LoraFactors factors{.scale = lora_.scale_of(target.name, target.fused), .experts = target.experts};
  if (lora_.config && lora_.config->has_lora_bias() && !target.is_parameter) {
    if (of_embedding) lora_.config->file().refuse("lora_bias", concat(target.name, " is an embedding"));
    factors.bias = add(kLoraBias, {.shape = {outputs}, .role = Role::Vector, .fill = Fill::Zeros}, 0, false);
  }
  if (lora_.uses_dora && !target.is_parameter) {
    // In 16 bits, a magnitude would already change the layer before any training.
    factors.magnitude =
        add(kDoraMagnitude,
            {.shape = {of_embedding ? inputs : outputs}, .role = Role::Vector, .keeps_fp32 = true}, 0,
            of_embedding);
  }
  if (of_embedding) {
    const auto factor = [&](std::vector<int64_t> shape, Fill fill) {
      return layout::TensorSpec{
          .shape = std::move(shape), .role = weight.role, .fill = fill, .transposed = true};
    };
    factors.up = add(kEmbeddingA, factor({width, outputs}, Fill::Zeros), 1, /*along_inputs=*/false);
    factors.down = add(kEmbeddingB, factor({inputs, width}, Fill::Normal), 0, /*along_inputs=*/true);
    return factors;
  }
  const Fill fill = lora_.config && lora_.config->starts_gaussian() ? Fill::Normal : Fill::UniformByInputs;
  factors.down = add(kLoraDown, {.shape = {width, inputs}, .role = weight.role, .fill = fill}, 1, true);
  factors.up = add(kLoraUp, {.shape = {outputs, width}, .role = weight.role, .fill = Fill::Zeros}, 0, false);
  return factors;
}

const LoraFactors* Adapter::factors_of(const std::string& weight) const {
  const auto found = factors_.find(weight);
  return found == factors_.end() ? nullptr : &found->second;
}

const TokenRows* Adapter::token_rows_of(const std::string& weight) const {
  const auto found = token_rows_.find(weight);
  return found == token_rows_.end() ? nullptr : &found->second;
}

bool Adapter::changes_table(const std::string& weight) const {
  const LoraFactors* factors = factors_of(weight);
  return token_rows_.contains(weight) ||
         (factors != nullptr && factors->up->spec().role == layout::Role::Embedding);
}

}  // namespace shoal::nn
