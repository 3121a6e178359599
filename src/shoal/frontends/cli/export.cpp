#include "shoal/models/export.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/cores.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/cli/stoppable.h"

namespace shoal::cli {

void add_export(CLI::App& app) {
  const auto options = std::make_shared<models::ExportOptions>();
  CLI::App& flags = *app.add_subcommand("export", "Turn a checkpoint or a LoRA adapter into a model folder");
  flags.add_option("source", options->source, "A checkpoint, an adapter or a model")->required();
  add_path(flags, "destination", options->destination, "The folder to write")->required();
  add_dtype_flag(flags, options->dtype);
  add_base_flag(flags, options->base);
  add_size(flags, "--max-shard-size", options->max_file_bytes, "The largest weight file; by default 5GB");
  flags.add_flag("--overwrite", options->overwrite, "Replace a model in the destination");
  flags.callback([options] {
    accelerator::configure_process(threads_for_rank({}));
    run_stoppable(options->destination, std::bind_front(models::export_model, *options));
  });
}

}  // namespace shoal::cli
