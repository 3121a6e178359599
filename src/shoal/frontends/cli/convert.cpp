// `shoal export` and `shoal import`, which convert checkpoints.

#include <CLI/CLI.hpp>

#include <functional>
#include <utility>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/file.h"
#include "shoal/core/resources.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/launch/signals.h"
#include "shoal/io/checkpoint/checkpoint_manager.h"
#include "shoal/models/export.h"
#include "shoal/training/trainer/import.h"

namespace shoal::cli {
namespace {

// Runs `job`, which fills `folder`, so that a stop signal leaves nothing behind. The job must call the
// function that it is given before it writes anything, and often afterwards. Before the first call, as during
// a download, a signal kills the process at once. After it, the next call throws, and the job cleans up as it
// unwinds.
template <typename Job>
void run_stoppable(const fs::path& folder, const Job& job) {
  bool is_catching = false;
  const std::function<void()> throw_if_stopped = [&] {
    if (!std::exchange(is_catching, true)) launch::catch_stop_signals();
    exit_if_stopped();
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

}  // namespace

void add_export(CLI::App& app) {
  const auto options = std::make_shared<models::ExportOptions>();
  CLI::App& flags = *app.add_subcommand("export", "Turn a checkpoint or a LoRA adapter into a model folder");
  flags.add_option("source", options->source, "A checkpoint, an adapter or a model")->required();
  add_path(flags, "destination", options->destination, "The folder to write")->required();
  add_dtype_flag(flags, options->dtype);
  add_base_flag(flags, options->base);
  flags.add_flag("--original-base", options->original_base,
                 "Merge a QLoRA adapter into the base's own weights, instead of the rounded ones");
  add_size(flags, "--max-shard-size", options->max_file_bytes, "The largest weight file; by default 5GB");
  flags.add_flag("--overwrite", options->overwrite, "Replace a model in the destination");
  flags.callback([options] {
    accelerator::configure_process(threads_for_rank({}));
    run_stoppable(options->destination, std::bind_front(models::export_model, *options));
  });
}

void add_import(CLI::App& app) {
  const auto options = std::make_shared<trainer::ImportOptions>();
  CLI::App& flags = *app.add_subcommand("import", "Turn a DeepSpeed ZeRO checkpoint into one to resume");
  add_path(flags, "source", options->source, "DeepSpeed's or Trainer's checkpoint folder")->required();
  add_model_flag(flags, options->model);
  add_path(flags, "--output", options->output, "A new folder, which `shoal train --resume` continues")
      ->required();
  flags.add_option("--tag", options->tag, "Which save to take; by default the latest")->type_name("TAG");
  flags.callback([options] {
    accelerator::configure_process(threads_for_rank({}));
    run_stoppable(options->output, std::bind_front(trainer::import_deepspeed, *options));
  });
}

}  // namespace shoal::cli
