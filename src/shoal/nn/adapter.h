#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "shoal/nn/lora.h"
#include "shoal/nn/lora_factors.h"
#include "shoal/nn/peft_names.h"

namespace shoal::nn {

// A model's LoRA adapter. As the model declares its parameters, the adapter decides by PEFT's rules which of
// them it changes, and declares its own tensors. Training, generation and export all find those here.
class Adapter {
 public:
  // Makes a parameter of the present unit from a spec that is already split.
  using Declare = std::function<ops::Parameter&(layout::TensorSpec)>;

  Adapter(Lora lora, PeftNames names, Declare declare)
      : lora_(std::move(lora)), names_(std::move(names)), declare_(std::move(declare)) {}

  // Takes note of one of the base model's parameters, and returns whether the adapter trains it in full.
  // `alias` is the output head's name if the head is tied to it, and otherwise empty.
  bool add_base(const std::string& name, const std::string& alias);

  // These add the adapter's tensors for weights that it targets. A weight's bias must be declared afterwards.
  void add_linear(const layout::TensorSpec& weight);
  void add_router(const layout::TensorSpec& weight);
  void add_table(const layout::TensorSpec& weight);  // The first one must be the input embedding.

  // `gate_up` has one list of parameters for the gate and one for the up projection, or a single list. Each
  // list has a parameter for each expert, or one stack.
  using Matrices = std::vector<ops::Parameter*>;
  void add_experts(std::span<const Matrices> gate_up, const Matrices& down, int64_t experts);

  // Call this after adding every parameter. For a new adapter, it refuses a name that matched nothing.
  void check_selection() const;

  // Refuses what can be generated from and exported, but not trained.
  void check_training() const;

  // A tensor that the adapter changes for all rows of a batch, so that no row could use the bare base or
  // another adapter, or else empty. Linear layers are adapted by row, and in generation so are experts.
  const std::string& shared_change(bool in_training) const {
    return shared_change_.empty() && in_training ? changed_experts_ : shared_change_;
  }

  // Whether all the base model's parameters keep their values, so that turning the adapter off gives the
  // base.
  bool keeps_base() const { return copies_.empty(); }

  const Lora& lora() const { return lora_; }
  const PeftNames& names() const { return names_; }

  // These return null if the adapter has no such tensors for the weight.
  const LoraFactors* factors_of(const std::string& weight) const;
  const TokenRows* token_rows_of(const std::string& weight) const;

  // Whether the weight is an embedding or head that the adapter changes.
  bool changes_table(const std::string& weight) const;

  // Whether the parameter belongs in the adapter's file rather than the base model's.
  bool holds(const std::string& parameter) const {
    return own_.contains(parameter) || copies_.contains(parameter);
  }

  bool trains_in_full(const std::string& parameter) const { return trained_in_full_.contains(parameter); }

  // The tensors that PEFT expects for such a parameter, without kAdapterPrefix. A tied one is saved twice.
  struct SavedName {
    std::string name;
    bool transposed = false;
  };
  std::vector<SavedName> saved_names(const std::string& parameter) const;

  // All the names under which a file may have it, starting with the usual one.
  std::vector<std::string> accepted_names(const std::string& parameter) const;

  // Whether a saved tensor that no parameter reads only repeats one that is read.
  bool is_repeated(const std::string& name) const;

  // The standard deviation of one of the adapter's own tensors that starts as Fill::Normal.
  double deviation_of(const std::string& parameter) const { return own_.at(parameter).deviation; }

  // How the saved settings select what the adapter changes.
  enum class Selection {
    AsGiven,     // As in the settings that the adapter started from.
    Targets,     // They name in full each module and parameter that LoRA adapts.
    Everything,  // So do "modules_to_save", whose short names may recur in other towers.
  };
  AdapterConfig config(std::string base_model, Selection selection) const;

 private:
  // How PEFT attaches one pair of factors.
  struct Target {
    // A module or a parameter, which "rank_pattern" and "alpha_pattern" are matched against.
    std::string name;
    std::string module;  // The factors are saved under this name.
    bool is_parameter = false;
    // The number of modules that it stands for, which multiplies the default rank and alpha.
    int64_t fused = 1;
    int64_t experts = 1;
  };

  // One of the adapter's own tensors.
  struct Own {
    std::string saved_name;
    double deviation = 1;
  };

  bool is_module_to_save(const std::string& name, bool has_copy);
  bool targets_module(const std::string& module, bool is_linear);
  bool targets_parameter(const std::string& parameter);
  std::optional<Target> stack_target(const std::string& module, bool is_gate_up, int64_t experts,
                                     int64_t outputs, int64_t inputs);
  void add_stack(const Target& target, std::span<const Matrices> parts);
  void add_token_rows(const layout::TensorSpec& weight, const std::vector<int64_t>& ids);
  LoraFactors add_factors(const layout::TensorSpec& weight, const Target& target);

  Lora lora_;
  PeftNames names_;
  Declare declare_;

  // These five are by the names of the model's parameters.
  std::map<std::string, LoraFactors> factors_;
  std::map<std::string, TokenRows> token_rows_;
  std::map<std::string, Own> own_;
  std::set<std::string> copies_;  // The base model's parameters of which the adapter has its own values.
  std::set<std::string> trained_in_full_;

  std::set<std::string> copied_names_;  // PEFT's names for `copies_`.
  std::string input_embedding_;
  std::string tied_embedding_;  // Empty unless the head is tied to it.
  std::vector<Target> targets_;
  std::string plain_only_;     // A target that takes neither dropout, DoRA nor a bias, or empty.
  std::string shared_change_;  // An embedding, a head or a copied tensor that the adapter changes, or empty.
  std::string changed_experts_;  // The same for experts.
  // From the full name of each module that is trained in full to a short one that every PEFT release matches.
  std::map<std::string, std::string> saved_modules_;
  std::set<std::string> used_targets_, used_parameters_, used_modules_to_save_;
};

}  // namespace shoal::nn
