#include "shoal/train/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <array>
#include <cerrno>

#include "shoal/checkpoint/optimizer_state.h"
#include "shoal/checkpoint/staging.h"
#include "shoal/model/save.h"
#include "shoal/train/reporter.h"

namespace shoal::train {
namespace {

constexpr const char* kCheckpoints = "checkpoints";

bool holds_a_run(const fs::path& folder) {
  const auto is_filled = [&](const char* name) {
    return fs::exists(folder / name) && !fs::is_empty(folder / name);
  };
  return model::holds_model_files(folder) || is_filled(kMetricsFile) || is_filled(kCheckpoints);
}

bool is_inside(const fs::path& path, const fs::path& folder) {
  const fs::path relative = fs::weakly_canonical(path).lexically_relative(fs::weakly_canonical(folder));
  return !relative.empty() && *relative.begin() != "..";
}

}  // namespace

OutputFolder::OutputFolder(const TrainOptions& options, comm::Communicator& world)
    : options_(options), world_(world), store_(options.output / kCheckpoints, world) {
  if (world.rank() == 0 && fs::is_directory(options.output)) {
    lock();
    require(options.resume || options.overwrite || !holds_a_run(options.output), options.output,
            " already holds a run or a model; pass --resume to continue it, --overwrite to replace it, or "
            "another --output");
  }
  world.barrier("checking the output folder");
}

void OutputFolder::lock() {
  if (lock_) return;
  lock_ = Descriptor(::open(options_.output.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // A file system that has no locks goes without.
  const bool taken = ::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  require(!taken, "another run is writing to ", options_.output, "; stop it, or pass another --output");
}

void OutputFolder::claim(const model::Model& model) {
  if (world_.rank() == 0) {
    const fs::path& output = options_.output;
    std::vector<fs::path> sources = {model.folder()};
    if (options_.model.adapter) sources.push_back(*options_.model.adapter);
    model::prepare_destination(output, sources);
    lock();
    if (options_.overwrite && holds_a_run(output)) {
      for (const fs::path& source : sources) {
        require(!is_inside(source, output / kCheckpoints), "--overwrite would remove ", source,
                "; pass another --output");
      }
      if (fs::exists(output / kCheckpoints)) checkpoint::Staging::discard(output / kCheckpoints);
      model::remove_model_files(output);
      fs::remove(output / kMetricsFile);
    }
    for (const fs::path& parent : {output, output / kCheckpoints})
      checkpoint::Staging::clear_leftovers(parent);
  }
  world_.barrier("claiming the output folder");
}

fs::path OutputFolder::save_checkpoint(const model::Model& model, const zero::ShardedModel& sharded,
                                       int64_t step, const Json& state) const {
  const auto write = [&](const fs::path& folder) {
    write_descriptions(model, sharded.policy().dtype, folder);
    return checkpoint::write_tensors(sharded, folder,
                                     std::array{model::weight_tensors(model, sharded, zero::kMaster),
                                                checkpoint::optimizer_tensors(sharded)});
  };
  return store_.save(step, state, write, options_.keep_last);
}

void OutputFolder::save_result(const model::Model& model, const zero::ShardedModel& sharded) const {
  checkpoint::Staging staging(options_.output, world_);
  write_descriptions(model, sharded.policy().dtype, staging.path());
  checkpoint::write_tensors(sharded, staging.path(),
                            std::array{model::weight_tensors(model, sharded, zero::kWeight)});
  // A resumed run replaces its earlier result, whose files may have had other names.
  if (world_.rank() == 0 && model::holds_model_files(options_.output))
    model::remove_model_files(options_.output);
  staging.publish_files(model.adapter_config() ? model::kAdapterConfig : "config.json");
}

void OutputFolder::write_descriptions(const model::Model& model, DType dtype, const fs::path& folder) const {
  if (world_.rank() != 0) return;
  if (const auto adapter = model.adapter_config()) {
    model::write_adapter_config(folder, *adapter);
  } else {
    model::write_model_config(model, folder, dtype);
  }
  model::copy_companions(model.folder(), folder);
  // The model must be prompted the way it was trained.
  if (const auto& custom = options_.rows.chat_template) {
    write_file_atomically(folder / "chat_template.jinja", read_text_file(*custom));
  }
}

}  // namespace shoal::train
