#pragma once

#include <algorithm>
#include <any>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shoal/nn/forward_context.h"
#include "shoal/nn/parameter_table.h"

namespace shoal::nn {

// Sizes of one element. Byte counts are doubles throughout the memory plan, so that no product overflows.
inline constexpr double kFp32Bytes = 4;
inline constexpr double kIndexBytes = 8;

// Memory as a function of the micro-batch.
struct ActivationBytes {
  double per_token = 0;
  double per_pair = 0;  // For each pair of tokens in a sequence, where attention stores a matrix of scores.
  double fixed = 0;

  double at(double tokens, double pairs) const { return per_token * tokens + per_pair * pairs + fixed; }
};

struct Activations {
  ActivationBytes saved;    // From forward until backward.
  ActivationBytes scratch;  // The peak of the temporaries in forward or backward.
};

// The result of one walk over a model, which needs no weights. Each module adds to it in a `describe` beside
// its `forward`. The tensor-parallel planner, the memory plan and the inference engine read it, so none of
// them knows any kind of module. Sizes are those of the tensor-parallel rank that the model was built for.
struct Description {
  // How the model would be trained. Only `activations` depends on these two.
  DType dtype = DType::Fp32;
  bool on_gpu = false;

  // One for each of the ParameterTable's units. tests/python/training/test_plan.py compares them with real
  // runs.
  std::vector<Activations> activations;
  std::vector<tensor_parallel::Region> regions;
  CacheSpec cache;
  std::set<const Rope*> ropes;
  int64_t inactive_weights = 0;  // Those that a token is not multiplied by: the experts that it skips.
  // By attention's window, summed over the layers: the multiplications for a query and a key that it sees.
  std::map<std::optional<int64_t>, int64_t> multiplies_per_pair;

  double value_bytes() const { return bytes_of(dtype); }

  // The unit that is being described.
  Activations& current() { return activations.back(); }
  void save(double bytes_per_token) { current().saved.per_token += bytes_per_token; }
  void need_scratch(double bytes_per_token) {
    current().scratch.per_token = std::max(current().scratch.per_token, bytes_per_token);
  }
};

// Where in a model a module is being built.
struct Scope {
  ParameterTable& table;
  std::string prefix;  // Of the decoder layer's tensor names, such as "model.layers.3.".
  int64_t layer;
  int64_t hidden_size;
};

// One branch of a decoder layer: a token mixer such as attention, or a feed-forward network. Its constructor
// adds its parameters to the ParameterTable, which splits them among the tensor-parallel ranks, attaches LoRA
// and packs them for generation.
class Module {
 public:
  virtual ~Module() = default;

  // Maps [tokens, hidden_size] to the same shape.
  virtual at::Tensor forward(const at::Tensor& x, const ForwardContext& context) const = 0;

  // Builds forward's graph, for a caller that never reads the result's values.
  virtual at::Tensor forward_for_graph(const at::Tensor& x, const ForwardContext& context) const {
    return forward(x, context);
  }

  // Adds its tensor-parallel regions, its cache and its memory use. Returns whether backward needs `x`.
  virtual bool describe(Description& description) const = 0;
};

// Holds the settings of any kind of Module by value, so that no list of kinds exists. A spec is a plain
// struct whose member type `Builds` names a Module with a constructor from (const Scope&, const Spec&).
class ModuleSpec {
 public:
  template <typename Spec, typename Built = typename Spec::Builds>
  ModuleSpec(Spec spec)  // NOLINT(google-explicit-constructor): any spec is a ModuleSpec.
      : spec_(std::move(spec)),
        build_([](const Scope& scope, const std::any& held) -> std::unique_ptr<Module> {
          return std::make_unique<Built>(scope, std::any_cast<const Spec&>(held));
        }) {}

  std::unique_ptr<Module> build(const Scope& scope) const { return build_(scope, spec_); }

  // Null if it holds another kind of spec.
  template <typename Spec>
  Spec* get_if() {
    return std::any_cast<Spec>(&spec_);
  }
  template <typename Spec>
  const Spec* get_if() const {
    return std::any_cast<Spec>(&spec_);
  }

 private:
  std::any spec_;
  std::unique_ptr<Module> (*build_)(const Scope&, const std::any&);
};

}  // namespace shoal::nn
