#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shoal/nn/adapter.h"
#include "shoal/nn/tensor_group.h"
#include "shoal/nn/unit_spec.h"
#include "shoal/nn/weight.h"
#include "shoal/parallel/tensor_parallel/plan.h"

namespace shoal::nn {

// Which parameters a run trains.
struct TuningOptions {
  std::vector<std::string> freeze;  // Globs on parameter names.
  std::optional<Lora> lora;         // Freezes the base model, except for modules that it trains in full.
  AdapterShapes saved_adapter;      // The tensors of the adapter that `lora` was saved with, if any.
  std::optional<Quantization> saved_quantization;  // How the base was held while that adapter was trained.

  // With LoRA, holds the frozen matrices only in this format, as QLoRA does. ZeRO then never sees them. The
  // dtype must be that of training.
  std::optional<PackedFormat> packed_base;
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
  // Some of PEFT's rules depend on the `model_type`.
  ParameterTable(TuningOptions tuning, TensorParallel tensor_parallel, std::string first_unit,
                 std::string model_type = "");
  ParameterTable(const ParameterTable&) = delete;
  ParameterTable& operator=(const ParameterTable&) = delete;

  // Parameters that are added from now on belong to a new unit.
  void begin_unit(std::string name);

  // Takes the spec of a full tensor, and creates the parameter for this rank's shard of it. `alias` is the
  // other name of a tied parameter, which freezing and LoRA's module lists also match.
  ops::Parameter& add(layout::TensorSpec spec, const std::string& alias = "");

  // Modules read parameters through these, which live as long as the table. A weight takes along what the
  // adapter has for it by then.
  const Weight& add_weight(std::vector<Weight::Part> parts, int64_t experts = 1,
                           std::optional<AbsorbedWeight::HeadSizes> absorbed = {});
  const Vector& add_vector(std::vector<ops::Parameter*> parts, float packed_offset = 0);
  const Vector& add_vector(layout::TensorSpec spec) { return add_vector(std::vector{&add(std::move(spec))}); }

  // Adds what PyTorch calls a buffer: a stored tensor that is loaded, saved and exported, but never trained.
  // As in PEFT, an adapter holds a copy of it if it belongs to one of the `modules_to_save`.
  const Vector& add_buffer(layout::TensorSpec spec) {
    spec.trainable = false;
    buffers_.insert(spec.name);
    return add_vector(std::move(spec));
  }
  bool is_buffer(const std::string& name) const { return buffers_.contains(name); }

  // Call this after adding every parameter. It refuses a glob or module name that matched nothing, and a
  // model with nothing to train.
  void check_selection() const;

  // Packs the weights that have no dense form, which training needs before its first step.
  void pack_frozen_base(const Packing& packing);

  // Builds one unit's copy for generation, which must have been dropped if it existed. The parameters are
  // not changed.
  void pack_unit(size_t unit, const Packing& packing);
  void drop_packed();

  // Whether the parameter has no dense form, and so is in no unit.
  bool is_packed_only(const std::string& name) const { return packed_base() && frozen_base_.contains(name); }

  // Some stored_rows of a frozen matrix, read from its packed form. Undefined for any other parameter.
  at::Tensor packed_rows(const std::string& name, layout::Range rows) const;

  // The format of one parameter in a model of this format. What QLoRA holds dense in training is never
  // quantized, so that generation uses the values that the adapter learned with.
  PackedFormat format_of(const std::string& name, const PackedFormat& format) const;

  // Null without LoRA. A module offers it each weight that it adds.
  Adapter* adapter() { return adapter_ ? &*adapter_ : nullptr; }
  const Adapter* adapter() const { return adapter_ ? &*adapter_ : nullptr; }

  const std::optional<PackedFormat>& packed_base() const { return tuning_.packed_base; }
  std::optional<Quantization> base_quantization() const {
    return packed_base() ? packed_base()->quantization : std::nullopt;
  }
  const std::optional<Quantization>& saved_quantization() const { return tuning_.saved_quantization; }
  const std::optional<Lora>& lora() const { return tuning_.lora; }
  const TensorGroup& group() const { return group_; }
  const tensor_parallel::Plan& plan() const { return plan_; }
  std::span<const UnitSpec> units() const { return units_; }
  std::vector<layout::TensorSpec> specs() const;

  // Returns null if there is no parameter of that name.
  const layout::TensorSpec* find(const std::string& name) const;
  const ops::Parameter& at(const std::string& name) const { return *by_name_.at(name); }

  // Whether the parameter belongs in the adapter rather than the base model.
  bool in_adapter(const std::string& name) const { return adapter_ && adapter_->holds(name); }

 private:
  struct UnitWeights {
    std::deque<Weight> weights;
    std::deque<Vector> vectors;
  };

  ops::Parameter& declare(layout::TensorSpec spec);
  bool may_be_packed_only(const ops::Parameter* matrix) const;
  bool is_frozen(const std::string& name);

  TuningOptions tuning_;
  TensorGroup group_;
  tensor_parallel::Plan plan_;
  int rank_;
  std::deque<ops::Parameter> parameters_;
  std::map<std::string, const ops::Parameter*> by_name_;
  std::vector<UnitSpec> units_;
  std::deque<UnitWeights> unit_weights_;
  std::optional<Adapter> adapter_;
  std::set<std::string> buffers_, used_globs_;
  // The matrices that need no dense form if LoRA is used, each with its weight and its part of that.
  std::map<std::string, std::pair<const Weight*, size_t>> frozen_base_;
};

}  // namespace shoal::nn
