#include "shoal/training/trainer/memory_check.h"

#include <array>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/numbers.h"
#include "shoal/core/log.h"
#include "shoal/core/memory.h"
#include "shoal/core/parallel.h"
#include "shoal/core/rank_environment.h"
#include "shoal/training/memory/choice.h"

namespace shoal::trainer {
namespace {

// Sets the job's ranks per host and threads, and returns the free memory and disk space of the tightest host.
// Every rank gets the same answer.
memory::Room survey_hosts(memory::Job& job, const fs::path& output, comm::Communicator& world) {
  memory::Room room = memory::room_on_disk(job.settings.offload, output);
  const double local_ranks = rank_from_environment().value_or(RankInfo()).local_size;
  const std::optional<accelerator::DeviceMemory> gpu = accelerator::device_memory();
  // The plan includes the program itself, which is resident already. Values are negated where the minimum is
  // wanted, so that one Max reduction serves all.
  std::array<double, 6> most = {-(available_bytes() / local_ranks + resident_bytes()),
                                -(gpu ? gpu->available : memory::Room::kUnlimited),
                                -room.disk / local_ranks,
                                room.disk_is_memory ? 1.0 : 0.0,
                                local_ranks,
                                static_cast<double>(thread_count())};
  comm::all_reduce_numbers<double>(world, most, comm::Reduction::Max, "checking the memory");
  job.ranks_per_host = static_cast<int>(most[4]);
  job.threads = static_cast<int>(most[5]);
  return {-most[0] * most[4], -most[1], -most[2] * most[4], room.swap_folder, most[3] != 0};
}

std::string describe_way_out(const memory::Inventory& model, memory::Job job, const memory::Room& room,
                             const config::TrainFlags& flags) {
  job.rows.typical = job.rows.longest;  // The advice must hold for any order of the rows.
  const std::optional<memory::Choice> choice = memory::fastest_that_fits(model, job, room);
  if (!choice) return memory::explain_no_fit(model, job, room);
  const bool replaces_flags = flags.zero_stage || flags.micro_batch || flags.grad_accum;
  return concat("It would fit with ",
                choice->job.activation_checkpointing ? "--activation-checkpointing and " : "",
                "this as its --config",
                replaces_flags ? ", in place of --zero-stage, --micro-batch and --grad-accum" : "", ":\n  ",
                memory::ds_config_for(*choice, flags).dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

void check_memory(const TrainOptions& options, const config::TrainSettings& settings,
                  const models::ModelMetadata& model, const data::Dataset& data, comm::Communicator& world) {
  std::optional<memory::Inventory> inventory;
  try {
    inventory.emplace(model, settings, !accelerator::device().is_cpu(), /*quiet=*/true);
  } catch (const InputError&) {
    // A glob or rule may name tensors that only the weight files have. If it is really wrong, opening those
    // files will report it.
    return;
  }
  memory::Job job{.settings = settings,
                  .activation_checkpointing = options.activation_checkpointing,
                  .ranks = world.size()};
  if (options.steps != 0) {
    job.rows = {static_cast<double>(data.longest_row()), data.mean_row(), static_cast<double>(data.size())};
  }
  const memory::Room room = survey_hosts(job, options.output, world);
  const memory::Footprint footprint = memory::predict(*inventory, job);
  if (const auto shortage = memory::find_shortage(footprint, job, room, memory::kLeastLikely)) {
    reject("this run needs ", *shortage, ".\n", describe_way_out(*inventory, job, room, options.flags),
           "\n`shoal plan` shows where the memory goes, and --no-memory-check starts the run anyway.");
  }
  if (const auto shortage = memory::find_shortage(footprint, job, room, 1)) {
    log_warning("this run may not fit: it needs about ", *shortage);
  }
}

}  // namespace shoal::trainer
