#include "shoal/models/export.h"

#include "shoal/core/log.h"
#include "shoal/io/checkpoint/disk_space.h"
#include "shoal/io/checkpoint/staging.h"
#include "shoal/models/destination.h"
#include "shoal/models/merge.h"

namespace shoal::models {

void export_model(const ExportOptions& options, const std::function<void()>& throw_if_stopped) {
  const fs::path& folder = options.destination;
  const auto refuse_a_model = [&] {
    require(options.overwrite || model_files(folder).empty(), folder,
            " already holds a model or a part of one; name another folder, or pass --overwrite");
  };
  refuse_a_model();  // Before any download.
  const auto world = comm::single_rank();
  const PretrainedModel source({options.source, options.base, options.dtype}, world);
  const Model& model = source.model;
  const DType dtype = export_dtype(source, options.dtype);
  const std::vector<fs::path> sources = {source.folder, model.folder()};
  throw_if_stopped();
  prepare_destination(folder, sources);
  const checkpoint::FolderLock lock(folder, checkpoint::FolderLock::Purpose::Run);
  checkpoint::Staging::recover(folder);
  refuse_a_model();  // Another command may have finished meanwhile.

  const Destination destination(folder, model.config().json, model.auxiliary_files(), sources,
                                Destination::UnreadFiles::Refuse);
  checkpoint::require_space(
      folder, checkpoint::space_for_file(merged_bytes(source, dtype)) + destination.space_for_descriptions(),
      concat("the model in ", name_of(dtype)), "free some space, or name another folder");
  const auto config = [&](const fs::path& staged) { write_model_config(model.config(), staged, dtype); };
  const auto weights = [&](const fs::path& staged, const hub::Metadata& metadata) {
    write_merged_weights(source, staged, dtype, options.max_file_bytes, metadata, throw_if_stopped);
  };
  Destination::publish(&destination, folder, {config, weights}, *world);
  log_info("Wrote the model in ", name_of(dtype), " to ", folder);
}

}  // namespace shoal::models
