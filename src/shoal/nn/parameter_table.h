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
#include "shoal/nn/weight.h"
#include "shoal/parallel/tensor_parallel/plan.h"

namespace shoal::nn {

// Which parameters a run trains.
struct TuningOptions {
  std::vector<std::string> freeze;  // Globs on parameter names.
  std::optional<Lora> lora;         // Freezes the base model, except for modules that it trains in full.

  // The names and shapes of the base model's tensors that a saved adapter replaces with its own copies.
  std::map<std::string, std::vector<int64_t>> replaced;

  // With LoRA, holds the frozen matrices only in this format, as QLoRA does. ZeRO then never sees them. The
  // dtype must be that of training.
  std::optional<PackedFormat> packed_base;
};

// The two matrices that LoRA adds to a linear layer, and the factor that scales their product.
struct LoraFactors {
  ops::Parameter* down;
  ops::Parameter* up;
  double scale;
};

// The ranks that split the layers, and how they split each tensor.
struct TensorParallel {
  std::shared_ptr<comm::Communicator> group = comm::single_rank();
  tensor_parallel::Plan plan;
  int rank = group->rank();  // Whose shards to declare. The memory plan sets it, and has no group.
};

// Owns a model's parameters, groups them into ZeRO's units, and decides which are trainable. A parameter has
// no value until a ShardedModel binds it. The table also owns the Weights and Vectors through which modules
// read the parameters, and so can pack the entire model.
class ParameterTable {
 public:
  ParameterTable(TuningOptions tuning, TensorParallel tensor_parallel, std::string first_unit)
      : tuning_(std::move(tuning)),
        group_(std::move(tensor_parallel.group)),
        plan_(std::move(tensor_parallel.plan)),
        rank_(tensor_parallel.rank) {
    begin_unit(std::move(first_unit));
  }

  // Parameters that are added from now on belong to a new unit.
  void begin_unit(std::string name);

  // Takes the spec of a full tensor, and creates the parameter for this rank's shard of it. `alias` is the
  // other name of a tied parameter, which freezing and LoRA's module lists also match.
  ops::Parameter& add(layout::TensorSpec spec, const std::string& alias = "");

  // Modules read parameters through these, which live as long as the table.
  const Weight& add_weight(std::vector<Weight::Part> parts, int64_t experts = 1);
  const Vector& add_vector(std::vector<ops::Parameter*> parts);
  const Vector& add_vector(layout::TensorSpec spec) { return add_vector(std::vector{&add(std::move(spec))}); }

  // Adds what PyTorch calls a buffer: a stored tensor that is loaded, saved and exported, but never trained.
  // As in PEFT, an adapter holds a copy of it if it belongs to one of the `modules_to_save`.
  const Vector& add_buffer(layout::TensorSpec spec) {
    spec.trainable = false;
    return add_vector(std::move(spec));
  }

  // Adds LoRA's tensors for a linear layer with these unsplit widths, if LoRA targets it.
  std::optional<LoraFactors> add_lora(const std::string& module, int64_t inputs, int64_t outputs);

  // The same for an embedding or output head that has been added, and for its trainable tokens. Only saved
  // adapters have such tensors. They are merged into the matrix when it is packed, and cannot be trained.
  void add_embedding_lora(const std::string& weight);
  void add_token_rows(const std::string& weight, bool is_input_embedding);

  // Call this after adding every parameter. It refuses a glob or module name that matched nothing, and a
  // model with nothing to train.
  void check_selection() const;

  // Packs the weights that have no dense form, which training needs before its first step.
  void pack_frozen_base(const Packing& packing);

  // Builds one unit's copy for generation, which must have been dropped if it existed. The parameters are
  // not changed.
  void pack_unit(size_t unit, const Packing& packing);
  void drop_packed();

  // Throws if the adapter changes more than linear layers. Such changes hold for all rows, so no row could
  // use the bare base or another adapter.
  void require_separable_adapter() const;

  const std::optional<PackedFormat>& packed_base() const { return tuning_.packed_base; }
  const std::optional<Lora>& lora() const { return tuning_.lora; }
  const TensorGroup& group() const { return group_; }
  const tensor_parallel::Plan& plan() const { return plan_; }
  std::span<const UnitSpec> units() const { return units_; }
  std::vector<layout::TensorSpec> specs() const;

  // Returns null if there is no parameter of that name.
  const layout::TensorSpec* find(const std::string& name) const;
  const ops::Parameter& at(const std::string& name) const { return *by_name_.at(name); }

  // Whether the module of this parameter has the LoRA tensor with that suffix, such as kLoraUp.
  bool has_lora(const std::string& name, const char* suffix) const {
    return by_name_.contains(module_of(name) + suffix);
  }

  // Whether the parameter belongs in the adapter rather than the base model.
  bool in_adapter(const std::string& name) const { return adapter_names_.contains(name); }

  // The modules that LoRA trains in full, named so that every PEFT release matches the same ones.
  const std::set<std::string>& saved_modules() const { return saved_modules_; }

 private:
  struct UnitWeights {
    std::deque<Weight> weights;
    std::deque<Vector> vectors;
  };

  bool adapts(const std::string& module, bool is_embedding_or_head);
  LoraFactors add_factors(const std::string& module, int64_t inputs, int64_t outputs, bool of_embedding);
  bool is_module_to_save(const std::string& name);
  bool is_frozen(const std::string& name);

  TuningOptions tuning_;
  TensorGroup group_;
  tensor_parallel::Plan plan_;
  int rank_;
  std::deque<ops::Parameter> parameters_;
  std::map<std::string, const ops::Parameter*> by_name_;
  std::vector<UnitSpec> units_;
  std::deque<UnitWeights> unit_weights_;
  std::string shared_change_;  // A tensor that the adapter changes for all rows, or empty.
  std::set<std::string> adapter_names_, saved_modules_;
  std::set<std::string> used_globs_, used_targets_, used_modules_to_save_;
};

}  // namespace shoal::nn
