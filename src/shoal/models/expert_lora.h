#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <set>

#include "shoal/core/layout/tensor_spec.h"
#include "shoal/io/hub/weights.h"
#include "shoal/nn/lora.h"
#include "shoal/nn/model_config.h"

namespace shoal::models {

// What a saved adapter adds to routers and routed experts. The decoder has no LoRA factors for those, so
// their updates can only be merged into the weights.
//
// Under transformers 4, PEFT saved a pair of factors for each expert's matrix. Under transformers 5 it saves
// one pair for the gate and up matrices of all a layer's experts, and one for their down matrices.
class ExpertLora {
 public:
  // The files must outlive it.
  ExpertLora(const hub::WeightFiles& files, const nn::Lora& lora, const nn::ModelConfig& config);

  bool changes(const std::string& weight) const { return sources_.contains(weight); }
  bool uses(const std::string& adapter_tensor) const { return used_.contains(adapter_tensor); }
  bool empty() const { return sources_.empty(); }

  // Returns the fp32 update for some stored_rows of this rank's shard of a weight that the adapter changes.
  at::Tensor update_rows(const layout::TensorSpec& spec, layout::Range rows) const;

 private:
  // The factors of `module` are [experts * rank, inputs] and [outputs, rank * experts].
  struct Source {
    std::string module;
    int64_t layer;
    double scale;
    int64_t experts;
    int64_t first_expert = 0;  // Where the weight begins, among the experts and among each one's outputs.
    int64_t first_output = 0;
  };

  struct Shape {
    int64_t experts, outputs, inputs;
  };

  void add_router(const nn::ModelConfig& config, int64_t layer);
  void add_experts(const nn::ModelConfig& config, int64_t layer);

  // Empty unless `module` has factors of that shape. `target` is what "rank_pattern" is matched against.
  std::optional<Source> find(const std::string& module, const std::string& target, Shape shape,
                             int64_t layer);
  const at::Tensor& factor(const Source& source, const char* suffix) const;

  const hub::WeightFiles& files_;
  nn::Lora lora_;
  std::map<std::string, Source> sources_;  // By the name of the base model's weight.
  std::set<std::string> used_;

  // The factors of the layer that was read last, since all its experts may share them.
  mutable int64_t cached_layer_ = -1;
  mutable std::map<std::string, at::Tensor> cached_;
};

}  // namespace shoal::models
