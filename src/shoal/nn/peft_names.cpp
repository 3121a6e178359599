#include "shoal/nn/peft_names.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "shoal/nn/names.h"

namespace shoal::nn {
namespace {

void replace_part(std::string& name, std::string_view part, std::string_view replacement) {
  const size_t found = name.find(part);
  if (found != std::string::npos) name.replace(found, part.size(), replacement);
}

// Mixtral's and Granite's files keep the names that their routers and experts had in transformers 4.
std::string in_transformers_5(std::string parameter) {
  replace_part(parameter, ".block_sparse_moe.gate.", ".mlp.gate.");
  replace_part(parameter, ".block_sparse_moe.router.layer.", ".block_sparse_moe.router.");
  replace_part(parameter, ".input_linear.weight", ".experts.gate_up_proj");
  replace_part(parameter, ".output_linear.weight", ".experts.down_proj");
  return parameter;
}

}  // namespace

std::string PeftNames::of(const std::string& parameter) const {
  std::vector<std::string> spellings = {parameter};
  if (module_of(parameter) == kHeadModule) {
    spellings.push_back("language_model." + parameter);
    spellings.push_back("embed_out" + parameter.substr(parameter.rfind('.')));
  }
  const auto used =
      std::ranges::find_if(spellings, [&](const std::string& name) { return has_module(module_of(name)); });
  return used == spellings.end() ? in_transformers_5(parameter) : *used;
}

std::string PeftNames::experts_module(const std::string& parameter) const {
  std::string name = in_transformers_5(parameter);
  if (is_mixtral()) replace_part(name, ".block_sparse_moe.", ".mlp.");
  return name.substr(0, name.rfind(".experts.")) + ".experts";
}

bool PeftNames::converts_expert_targets() const {
  constexpr std::array kFamilies = {"deepseek_v3", "glm4_moe",  "mixtral",   "olmoe",
                                    "qwen2_moe",   "qwen3_moe", "qwen3_next"};
  return std::ranges::count(kFamilies, model_type_) > 0;
}

std::vector<std::string> PeftNames::copies_of(const std::string& parameter) const {
  const std::string name = of(parameter), module = module_of(name), kind = name.substr(module.size());
  return {name, module + kBaseLayer + kind, module + kTokenBaseLayer + kind, parameter};
}

const std::vector<int64_t>* PeftNames::find(const std::string& name) const {
  const auto found = saved_.find(name);
  return found == saved_.end() ? nullptr : &found->second;
}

const std::vector<int64_t>* PeftNames::find_copy(const std::string& parameter) const {
  for (const std::string& name : copies_of(parameter)) {
    if (const std::vector<int64_t>* shape = find(name)) return shape;
  }
  return nullptr;
}

bool PeftNames::has_module(const std::string& module) const {
  const auto next = saved_.lower_bound(module + ".");
  return next != saved_.end() && next->first.starts_with(module + ".");
}

std::string without_wrappers(std::string name) {
  for (const char* wrapper : {kTokenBaseLayer, kBaseLayer, ".modules_to_save", ".original_module"}) {
    replace_part(name, wrapper, "");
  }
  return name;
}

}  // namespace shoal::nn
