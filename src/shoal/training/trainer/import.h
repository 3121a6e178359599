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

// Makes an output folder whose one checkpoint continues a DeepSpeed run. Bad input is refused before anything
// is written. It streams, so its memory does not grow with the tensors. It calls `throw_if_stopped` before it
// writes anything, and then for each chunk.
void import_deepspeed(const ImportOptions& options, const std::function<void()>& throw_if_stopped);

}  // namespace shoal::trainer
