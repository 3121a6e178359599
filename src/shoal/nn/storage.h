#pragma once

#include <string>
#include <vector>

#include "shoal/nn/names.h"

namespace shoal::nn {

// How a family's weight files differ from its parameters, which have the names that transformers gives them
// in memory. Stored tensors that are "copied" are not the decoder's, and go unchanged into every saved model.
struct Storage {
  bool is_wrapped = false;      // The decoder is part of a multimodal model, whose other parts are copied.
  bool has_mtp_layers = false;  // Layers after the last one predict further tokens, and are copied.
  std::vector<std::string> copied;  // Globs on the stored names of further tensors to copy.
  std::string head = kHeadModule;   // The output head's name in the files.
};

}  // namespace shoal::nn
