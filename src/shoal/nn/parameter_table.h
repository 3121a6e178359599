#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shoal/nn/lora.h"
#include "shoal/nn/tensor_group.h"
#include "shoal/nn/unit_spec.h"
#include "shoal/parallel/tensor_parallel/plan.h"

namespace shoal::nn {

// Which parameters a run trains.
struct TuningOptions {
  std::vector<std::string> freeze;  // Globs on parameter names.
  std::optional<Lora> lora;         // Freezes the base model, but for the modules that it trains whole.

  // The shapes of the base model's tensors that a saved adapter holds its own copy of, trained or not.
  std::map<std::string, std::vector<int64_t>> replaced;
};

// The two matrices that LoRA adds to a linear layer, and the number that their product is multiplied by.
struct LoraFactors {
  ops::Parameter* down;
  ops::Parameter* up;
  double scale;
};

// Which share of each tensor this rank has.
struct TensorParallel {
  std::shared_ptr<comm::Communicator> group = comm::single_rank();
  tensor_parallel::Plan plan;
};

// Owns a model's parameters, grouped into units, and decides which are trainable. They have no values until a
// ShardedModel binds them.
class ParameterTable {
 public:
  ParameterTable(TuningOptions tuning, TensorParallel tensor_parallel, std::string first_unit)
      : tuning_(std::move(tuning)),
        group_(std::move(tensor_parallel.group)),
        plan_(std::move(tensor_parallel.plan)) {
    begin_unit(std::move(first_unit));
  }

  // Later parameters join this unit.
  void begin_unit(std::string name) { units_.push_back({std::move(name)}); }

  // Takes the spec of a whole tensor, and keeps that of this rank's share. `alias` is a tied parameter's
  // other name, which also selects it.
  ops::Parameter& add(layout::TensorSpec spec, const std::string& alias = "");

  // Adds LoRA's tensors for a linear layer of these whole widths, if it is a target.
  std::optional<LoraFactors> add_lora(const std::string& module, int64_t inputs, int64_t outputs);

  // The same for an embedding or output head that has been added, and for the rows of its trainable tokens.
  // Only a saved adapter has these, and they are merged into the table instead of being computed with.
  void add_table_lora(const std::string& weight);
  void add_token_rows(const std::string& weight, bool is_input_embedding);

  // Once all are added: refuses a glob or module name that selected nothing, and a model with nothing to
  // train.
  void check_selection() const;

  const std::optional<Lora>& lora() const { return tuning_.lora; }
  const TensorGroup& group() const { return group_; }
  const tensor_parallel::Plan& plan() const { return plan_; }
  std::span<const UnitSpec> units() const { return units_; }
  std::vector<layout::TensorSpec> specs() const;

  // Null if there is none of that name.
  const layout::TensorSpec* find(const std::string& name) const;

  // Whether the parameter belongs in the adapter rather than the base model.
  bool in_adapter(const std::string& name) const { return adapter_names_.contains(name); }

  // The modules that LoRA trains whole, by names that every PEFT release reads alike.
  const std::set<std::string>& whole_modules() const { return whole_modules_; }

 private:
  bool adapts(const std::string& module, bool is_table);
  LoraFactors add_factors(const std::string& module, int64_t inputs, int64_t outputs, bool of_embedding);
  bool is_trained_whole(const std::string& name);
  bool is_frozen(const std::string& name);

  TuningOptions tuning_;
  TensorGroup group_;
  tensor_parallel::Plan plan_;
  std::deque<ops::Parameter> parameters_;
  std::map<std::string, const layout::TensorSpec*> by_name_;
  std::vector<UnitSpec> units_;
  std::set<std::string> adapter_names_, whole_modules_;
  std::set<std::string> used_globs_, used_targets_, used_whole_;
};

}  // namespace shoal::nn
