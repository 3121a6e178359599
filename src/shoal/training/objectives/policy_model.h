#pragma once

#include "shoal/nn/decoder.h"
#include "shoal/training/engine/train_engine.h"

namespace shoal::objectives {

// The decoder that an engine trains, as objectives use it. The decoder and the engine must outlive it.
struct PolicyModel {
  // Gathers each layer's weights while it runs. The root unit must be gathered already.
  nn::Decoder::Forward forward(const nn::Batch& batch) const {
    const auto run = [this](size_t unit, const nn::Decoder::Blocks& layer, const ops::NamedTensors& inputs) {
      engine.coordinator().pre_forward(unit);
      // Recomputing inside the unit reuses the gather that backward needs anyway.
      ops::NamedTensors outputs =
          activation_checkpointing
              ? ops::recompute_in_backward(layer.forward, inputs, zero::trains(engine.model().units()[unit]),
                                           layer.again)
              : layer.forward(inputs);
      engine.coordinator().post_forward(unit);
      return outputs;
    };
    return decoder.forward(batch, run);
  }

  // Whether turning the adapter off gives the base model. It does not without LoRA, or if the adapter has its
  // own values for some of the base's parameters, such as those of `modules_to_save`.
  bool has_base() const {
    const nn::Adapter* adapter = decoder.parameters().adapter();
    return adapter != nullptr && adapter->keeps_base();
  }

  const nn::Decoder& decoder;
  engine::TrainEngine& engine;
  bool activation_checkpointing;
};

}  // namespace shoal::objectives
