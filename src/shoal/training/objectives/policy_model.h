#pragma once

#include "shoal/nn/decoder.h"
#include "shoal/training/engine/train_engine.h"

namespace shoal::objectives {

// The decoder that an engine trains, as objectives use it. The decoder and the engine must outlive it.
struct PolicyModel {
  // Gathers each layer's weights while it runs. The root unit must be gathered already.
  nn::Decoder::Forward forward(const nn::Batch& batch) const;

  const nn::Decoder& decoder;
  engine::TrainEngine& engine;
  bool activation_checkpointing;
};

}  // namespace shoal::objectives
