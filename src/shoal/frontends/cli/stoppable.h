#pragma once

#include <CLI/CLI.hpp>

#include <functional>
#include <utility>

#include "shoal/core/file.h"
#include "shoal/frontends/launch/signals.h"
#include "shoal/io/checkpoint/checkpoint_manager.h"

namespace shoal::cli {

// Runs `job`, which fills `folder`, so that a stop signal leaves nothing behind. The job must call the
// function that it is given before it writes anything, and often afterwards. Before the first call, as during
// a download, a signal kills the process at once. After it, the next call throws, and the job cleans up as it
// unwinds.
template <typename Job>
void run_stoppable(const fs::path& folder, const Job& job) {
  bool is_catching = false;
  const std::function<void()> throw_if_stopped = [&] {
    if (!std::exchange(is_catching, true)) launch::catch_stop_signals();
    if (launch::stop_requested()) throw CLI::RuntimeError(launch::exit_code_for(launch::stop_signal()));
  };
  std::error_code ignored;
  const bool is_new = !fs::exists(fs::symlink_status(folder, ignored));
  try {
    job(throw_if_stopped);
  } catch (...) {
    if (is_new && is_catching) {
      // These remove only empty folders.
      fs::remove(folder / checkpoint::kCheckpointsFolder, ignored);
      fs::remove(folder, ignored);
    }
    throw;
  }
}

}  // namespace shoal::cli
