#include "shoal/training/trainer/import.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/cores.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/cli/stoppable.h"

namespace shoal::cli {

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
