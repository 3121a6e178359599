#pragma once

#include <functional>
#include <optional>
#include <string>

#include "shoal/core/file.h"

namespace shoal::trainer {

struct ImportOptions {
  fs::path source;  // DeepSpeed's save directory, or one tag's folder.
  std::optional<std::string> tag;
  std::string model;  // A folder or a hub name. Its weights are not needed.
  fs::path output;
};

// Converts a DeepSpeed checkpoint into an output folder that `shoal train --resume` continues. Bad input is
// refused before anything is written. Tensors are streamed, so memory does not grow with their size. It calls
// `throw_if_stopped` before it writes anything, and then for each chunk.
void import_deepspeed(const ImportOptions& options, const std::function<void()>& throw_if_stopped);

}  // namespace shoal::trainer
