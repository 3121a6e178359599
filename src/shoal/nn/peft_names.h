#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shoal::nn {

// The shapes of a saved adapter's tensors, by their names without kAdapterPrefix. Empty for a new adapter.
using AdapterShapes = std::map<std::string, std::vector<int64_t>>;

// Translates the names of a model's parameters into those that PEFT sees, which are transformers' names in
// memory. Some of these changed between releases. A saved adapter's tensors show which spelling it uses, and
// a new adapter takes that of transformers 5.
class PeftNames {
 public:
  // `saved` must outlive it.
  PeftNames(std::string model_type, const AdapterShapes& saved)
      : model_type_(std::move(model_type)), saved_(saved) {}

  std::string of(const std::string& parameter) const;

  // The module in which transformers 5 stacks the experts that this parameter belongs to.
  std::string experts_module(const std::string& parameter) const;

  // Whether PEFT applies targets that name a router or an expert's matrix to the parameters that replaced
  // those modules in transformers 5. It does so only for families that transformers 4 had already.
  bool converts_expert_targets() const;
  bool is_mixtral() const { return model_type_ == "mixtral"; }
  bool router_is_module() const { return model_type_.starts_with("gemma4"); }

  // The names under which an adapter may hold its own copy of one of the base model's parameters.
  std::vector<std::string> copies_of(const std::string& parameter) const;

  // These return the shape of a saved tensor, or null if there is none.
  const std::vector<int64_t>* find(const std::string& name) const;
  const std::vector<int64_t>* find_copy(const std::string& parameter) const;

  bool is_saved() const { return !saved_.empty(); }
  bool has_module(const std::string& module) const;

 private:
  std::string model_type_;
  const AdapterShapes& saved_;
};

// Removes the parts that PEFT's wrappers around a module insert into the names of its own tensors.
std::string without_wrappers(std::string name);

}  // namespace shoal::nn
