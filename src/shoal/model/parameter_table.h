#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shoal/model/lora.h"
#include "shoal/zero/sharded_model.h"

namespace shoal::model {

inline constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
inline constexpr const char* kHeadName = "lm_head.weight";

// Which parameters a run trains.
struct Tuning {
  std::vector<std::string> freeze;  // Globs on parameter names.
  std::optional<Lora> lora;         // Freezes the base model, but for the modules that it trains whole.
};

// Owns a model's parameters, grouped into units, and decides which are trainable. They have no values until a
// ShardedModel binds them.
class ParameterTable {
 public:
  ParameterTable(Tuning tuning, std::string first_unit) : tuning_(std::move(tuning)) {
    begin_unit(std::move(first_unit));
  }

  // Later parameters join this unit.
  void begin_unit(std::string name) { units_.push_back({std::move(name)}); }

  // `alias` is a tied parameter's other name, which also selects it.
  ops::Parameter& add(layout::TensorSpec spec, const std::string& alias = "");

  // Whether this linear layer gets LoRA factors.
  bool adapts(const std::string& module);

  // Once all are added: refuses a glob or module name that selected nothing, and a model with nothing to
  // train.
  void check_selection() const;

  const std::optional<Lora>& lora() const { return tuning_.lora; }
  std::span<const zero::UnitSpec> units() const { return units_; }
  std::vector<layout::TensorSpec> specs() const;

  // Whether the parameter belongs in the adapter rather than the base model.
  bool in_adapter(const std::string& name) const { return adapter_names_.contains(name); }

 private:
  bool is_trained_whole(const std::string& name);
  bool is_frozen(const std::string& name);

  Tuning tuning_;
  std::deque<ops::Parameter> parameters_;
  std::vector<zero::UnitSpec> units_;
  std::set<std::string> adapter_names_;
  std::set<std::string> used_globs_, used_targets_, used_whole_;
};

}  // namespace shoal::model
