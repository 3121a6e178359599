#pragma once

#include <any>
#include <memory>
#include <string>

#include "shoal/nn/description.h"
#include "shoal/nn/forward_context.h"
#include "shoal/nn/parameter_table.h"

namespace shoal::nn {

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
