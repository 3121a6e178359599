#include "shoal/model/parameter_table.h"

#include <fnmatch.h>

#include <algorithm>

#include "shoal/base/error.h"

namespace shoal::model {
namespace {

// Whether any selector accepts; those that do are noted in `used`.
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

ops::Parameter& ParameterTable::add(layout::TensorSpec spec, const std::string& alias) {
  bool adapter = is_lora_factor(spec.name);
  bool frozen = false;
  for (const std::string& name : {spec.name, alias}) {
    if (name.empty()) continue;
    adapter |= is_trained_whole(name);
    frozen |= is_frozen(name);
  }
  if (adapter) adapter_names_.insert(spec.name);
  spec.trainable = !frozen && (adapter || !lora());
  ops::Parameter& parameter = parameters_.emplace_back(plan_.apply(std::move(spec), group_.ranks().rank()));
  units_.back().parameters.push_back(&parameter);
  by_name_[parameter.spec().name] = &parameter.spec();
  return parameter;
}

const layout::TensorSpec* ParameterTable::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

bool ParameterTable::adapts(const std::string& module) {
  if (!lora()) return false;
  const bool targeted =
      lora()->targets.empty() || select(lora()->targets, used_targets_, [&](const std::string& target) {
        return ("." + module).ends_with("." + target);
      });
  return targeted && !is_trained_whole(module + ".weight");
}

bool ParameterTable::is_trained_whole(const std::string& name) {
  // As in PEFT, any enclosing module whose name ends that way: "norm" takes input_layernorm too.
  return lora() && select(lora()->trained_whole, used_whole_, [&](const std::string& ending) {
           return name.find(ending + ".") != std::string::npos;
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
  const Lora selection = lora().value_or(Lora());
  for (const std::string& target : selection.targets) {
    require(used_targets_.contains(target), "the LoRA target \"", target,
            "\" is not a linear layer of the blocks, such as q_proj; --lora-train-full trains other modules");
  }
  for (const std::string& module : selection.trained_whole) {
    require(used_whole_.contains(module), "there is no module \"", module,
            "\" to train in full; name one such as lm_head or input_layernorm");
  }
  require(std::any_of(parameters_.begin(), parameters_.end(),
                      [](const auto& parameter) { return parameter.trainable(); }),
          "--freeze leaves nothing to train; narrow it");
}

std::vector<layout::TensorSpec> ParameterTable::specs() const {
  std::vector<layout::TensorSpec> specs;
  specs.reserve(parameters_.size());
  for (const ops::Parameter& parameter : parameters_) specs.push_back(parameter.spec());
  return specs;
}

}  // namespace shoal::model
