#pragma once

#include <vector>

#include "shoal/nn/dropout.h"
#include "shoal/nn/norm.h"

namespace shoal::nn {

// A module and its connection to the residual stream. Each of the three norms is optional:
//   hidden = sum_norm(hidden + scale * dropout(output_norm(module(input_norm(input)))))
// Pre-norm models have the first, post-norm models the last, and sandwich norms are the first two.
struct SublayerSpec {
  enum class Input {
    Residual,    // The stream as the previous sublayer left it.
    LayerInput,  // The stream as it entered the layer, which puts the sublayers in parallel.
    MixerInput,  // What the mixer read, after its input norm.
  };

  ModuleSpec module;
  Input input = Input::Residual;
  std::optional<NormSpec> input_norm, output_norm, sum_norm;
  double scale = 1;
  Dropout dropout;  // Sublayers whose dropout has the same name use the same mask.
};

// The first sublayer is the mixer, the only one in which tokens see each other. The feed-forward comes next.
struct LayerSpec {
  std::vector<SublayerSpec> sublayers;
  double layer_drop = 0;  // The probability that a sequence skips the layer in training.
  // Unless it is empty, the name of a stored number that multiplies the layer's output.
  std::string scale_buffer;

  SublayerSpec& mixer() { return sublayers.at(0); }
  SublayerSpec& feed_forward() { return sublayers.at(1); }

  // The first module spec of this type, or null.
  template <typename Spec>
  const Spec* find() const {
    for (const SublayerSpec& sublayer : sublayers) {
      if (const Spec* spec = sublayer.module.get_if<Spec>()) return spec;
    }
    return nullptr;
  }
  template <typename Spec>
  Spec* find() {
    return const_cast<Spec*>(std::as_const(*this).template find<Spec>());
  }
};

// One transformer layer. It is also the unit that ZeRO gathers and that activation checkpointing recomputes.
class DecoderLayer {
 public:
  DecoderLayer(const Scope& scope, const LayerSpec& spec);

  // If `kept` is defined, it lists the only tokens that continue after the mixer, in the shared tensors too.
  // Without `needs_values`, the result has the right graph, but its values may be wrong.
  at::Tensor forward(const at::Tensor& input, const ForwardContext& context, const at::Tensor& kept,
                     bool needs_values) const;
  void describe(Description& description) const;

 private:
  // The order of the members is that of the parameters, which ZeRO's flat buffers follow.
  struct Sublayer {
    SublayerSpec::Input input;
    std::optional<Norm> input_norm, output_norm, sum_norm;
    std::unique_ptr<Module> module;
    double scale;
    Dropout dropout;
  };

  int64_t hidden_size_;
  std::vector<Sublayer> sublayers_;
  const Vector* scale_ = nullptr;
  Dropout layer_drop_;
};

}  // namespace shoal::nn
