#include "shoal/training/memory/fit.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "shoal/core/strings.h"
#include "shoal/io/config/config_file.h"

namespace shoal::memory {
namespace {

fs::path nearest_existing(const fs::path& folder) {
  fs::path path = fs::absolute(folder);
  for (std::error_code ignored; !fs::exists(path, ignored) && path.has_relative_path();) {
    path = path.parent_path();
  }
  return path;
}

using config::OffloadSettings;
using config::Placement;
using config::Tier;

// Typical speeds of one rank. They are not measured, since they only serve to rank the candidates.
struct Speeds {
  double multiplies;       // Per second.
  double overhead_tokens;  // The fixed cost of a micro-batch, as a number of tokens.
  double link;             // Bytes per second, like `memory`.
  Bytes memory;
};

constexpr Speeds kCpu{2e11, 64, 5e9, {.host = 2e10, .disk = 2e9}};
constexpr Speeds kGpu{1.5e14, 512, 1e11, {.host = 2e10, .device = 2e12, .disk = 2e9}};

double seconds_per_step(const Inventory& model, const Choice& choice) {
  const auto& [job, footprint, changes_offload] = choice;
  const zero::Policy policy = policy_of(model, job);
  const Speeds& speeds = policy.on_gpu ? kGpu : kCpu;
  double all = 0, trainable = 0;
  for (const Inventory::Unit& unit : model.units) {
    all += unit.all;
    trainable += unit.trainable;
  }
  const std::optional<int64_t>& batch_tokens = job.settings.batch_tokens;
  const double own_tokens = batch_tokens
                                ? *batch_tokens / static_cast<double>(policy.mesh.size(layout::kDataAxes))
                                : job.settings.grad_accum * job.settings.micro_batch * job.rows.typical;
  const double micro_batches =
      batch_tokens ? std::ceil(own_tokens / std::max(1.0, tokens_of(model, job))) : job.settings.grad_accum;
  const double products =
      2 + trainable / (all + model.packed_elements) + (job.activation_checkpointing ? 1 : 0);
  const double tokens = own_tokens + micro_batches * speeds.overhead_tokens;
  double seconds = tokens * products * model.multiplies_per_token / speeds.multiplies;

  const double reductions = policy.keep_gradients ? 1 : micro_batches;
  const double gathered = policy.keep_weights ? trainable : 2 * micro_batches * all;
  if (policy.mesh.size(layout::kDataAxes - policy.shard_axes) > 1)
    seconds += 2 * sizeof(float) * trainable / speeds.link;
  if (policy.shards() > 1) {
    seconds += (reductions * sizeof(float) * trainable + bytes_of(policy.dtype) * gathered) / speeds.link;
  }

  const auto time_to_move = [&](const Bytes& bytes) {
    return (policy.on_gpu ? bytes.host / speeds.memory.host : 0) + bytes.disk / speeds.memory.disk;
  };
  const Bytes& state = footprint.optimizer;
  const double in_place =
      policy.on_gpu ? state.device / speeds.memory.device : state.host / speeds.memory.host;
  return seconds + 2 * (in_place + time_to_move(state) + reductions * time_to_move(footprint.gradients) +
                        micro_batches * time_to_move(footprint.weights));
}

std::vector<OffloadSettings> offloads_for(int stage, bool on_gpu, const OffloadSettings& given,
                                          const Capacity& capacity) {
  if (given.zenflow) {  // Turning it off would change the result, so only the weights may move.
    std::vector<OffloadSettings> offloads(stage == 3 && on_gpu ? 2 : 1, given);
    offloads.back().weights = {Tier::Host};
    offloads.front().weights = {};
    return offloads;
  }
  std::vector<Placement> elsewhere = {{Tier::Disk, capacity.swap_folder}};
  if (on_gpu) elsewhere.insert(elsewhere.begin(), {Tier::Host});
  std::vector<OffloadSettings> offloads = {{.disk = given.disk}};
  for (const Placement& optimizer : elsewhere) {
    for (const double ratio : {0.25, 0.5, 0.75, 1.0}) {
      offloads.push_back({.optimizer = optimizer, .ratio = ratio, .disk = given.disk});
    }
  }
  if (stage < 3) return offloads;
  for (const Placement& weights : elsewhere) {
    offloads.push_back({.weights = weights, .disk = given.disk});  // Enough when little is trained.
    for (const Placement& optimizer : elsewhere) {
      offloads.push_back({.optimizer = optimizer, .weights = weights, .disk = given.disk});
    }
  }
  return offloads;
}

// The given micro-batch first, so that it wins a tie. With --batch-tokens the sizes count tokens.
std::vector<int64_t> micro_batches_for(const Inventory& model, const Job& job) {
  constexpr int64_t kLargest = 1024;
  const config::TrainSettings& settings = job.settings;
  if (settings.batch_tokens) {
    const int64_t least = std::max<int64_t>(2, std::llround(job.rows.longest));
    std::vector<int64_t> sizes = {std::max<int64_t>(least, std::llround(tokens_of(model, job)))};
    while (sizes.back() > least) sizes.push_back(std::max(least, sizes.back() / 2));
    return sizes;
  }
  const int64_t rows = settings.micro_batch * settings.grad_accum;
  std::vector<int64_t> sizes = {settings.micro_batch};
  for (int64_t size = 1; size <= std::min(rows, kLargest); ++size) {
    if (rows % size == 0 && size != settings.micro_batch) sizes.push_back(size);
  }
  return sizes;
}

// Every stage with every kind of offload, the given ones first.
std::vector<Choice> layouts_for(const Inventory& model, const Job& given, const Capacity& capacity) {
  std::vector<Choice> layouts;
  for (int turn = 0; turn < 4; ++turn) {
    Job job = given;
    const int stage = job.settings.zero_stage = (given.settings.zero_stage + turn) % 4;
    const OffloadSettings& own = given.settings.offload;
    if (turn == 0) layouts.push_back({.job = job});
    for (const OffloadSettings& offload : offloads_for(stage, model.on_gpu, own, capacity)) {
      job.settings.offload = offload;
      layouts.push_back({.job = job, .changes_offload = true});
    }
  }
  return layouts;
}

Job with_micro_batch(Job job, int64_t size, bool activation_checkpointing) {
  if (job.settings.batch_tokens) {
    job.settings.micro_batch_tokens = size;
  } else {
    job.settings.grad_accum = job.settings.micro_batch * job.settings.grad_accum / size;
    job.settings.micro_batch = size;
  }
  job.activation_checkpointing |= activation_checkpointing;
  return job;
}

// If no layout fits even with micro-batches of one row, returns the shortage of the one that needs the least.
std::optional<std::string> least_shortage(const Inventory& model, const Job& given,
                                          const Capacity& capacity) {
  std::optional<std::string> phrase;
  std::pair<double, double> least;
  for (const Choice& layout : layouts_for(model, given, capacity)) {
    const Job job = with_micro_batch(layout.job, 1, true);
    const Footprint footprint = predict(model, job, capacity);
    std::optional<std::string> shortage = find_shortage(footprint, job, capacity, kAdviceMargin);
    if (!shortage) return std::nullopt;
    const Bytes bytes = footprint.total();
    const std::pair memory(bytes.device, bytes.host);
    if (phrase && memory >= least) continue;
    least = memory;
    phrase = std::move(shortage);
  }
  return phrase;
}

Json section_for(const Placement& placement) {
  if (placement.tier == Tier::Host) return {{"device", "cpu"}};
  return {{"device", "nvme"}, {"nvme_path", placement.folder.string()}};
}

void write_offload(const OffloadSettings& offload, Json& zero) {
  for (const char* key : {"offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_param",
                          "cpu_offload_params", "reflow"}) {
    zero.erase(key);
  }
  if (offload.optimizer.tier != Tier::Device) zero["offload_optimizer"] = section_for(offload.optimizer);
  if (offload.ratio < 1) zero["offload_optimizer"]["ratio"] = offload.ratio;
  if (offload.weights.tier != Tier::Device) zero["offload_param"] = section_for(offload.weights);
  for (const char* key : {"offload_optimizer", "offload_param"}) {
    const bool on_disk = zero.contains(key) && zero[key].contains("nvme_path");
    if (on_disk && offload.disk.parts_in_flight != config::DiskSettings().parts_in_flight) {
      zero[key]["buffer_count"] = offload.disk.parts_in_flight;
    }
  }
}

}  // namespace

Capacity disk_capacity(const config::OffloadSettings& offload, const fs::path& fallback) {
  std::vector<fs::path> folders;
  for (const config::Placement& placement : {offload.optimizer, offload.weights}) {
    if (placement.tier == config::Tier::Disk) folders.push_back(placement.folder);
  }
  if (folders.empty()) folders.push_back(fallback);

  Capacity capacity{.disk = 0, .swap_folder = folders.front(), .disk_is_memory = true};
  std::set<dev_t> counted;
  for (const fs::path& folder : folders) {
    const fs::path existing = nearest_existing(folder);
    struct stat file{};
    struct statfs system{};
    // The error is left to the code that opens the swap file, which explains it better.
    if (::stat(existing.c_str(), &file) != 0 || ::statfs(existing.c_str(), &system) != 0) {
      return {.swap_folder = folders.front()};
    }
    if (counted.insert(file.st_dev).second) {
      capacity.disk += static_cast<double>(system.f_bavail) * system.f_bsize;
    }
    capacity.disk_is_memory &= system.f_type == TMPFS_MAGIC;
  }
  return capacity;
}

std::optional<std::string> find_shortage(const Footprint& footprint, const Job& job, const Capacity& capacity,
                                         double margin) {
  const auto needs = [&](double factor) {
    const Bytes rank = footprint.total(factor);
    const double disk = rank.disk * job.ranks_per_host;
    return Bytes{rank.host * job.ranks_per_host + (capacity.disk_is_memory ? disk : 0), rank.device, disk};
  };
  const auto phrase = [](double needed, const std::string& of_what, double available) {
    return concat(format_bytes(whole_bytes(needed)), " of ", of_what, ", and ",
                  format_bytes(whole_bytes(available)), " is available");
  };
  const Bytes judged = needs(margin), shown = needs(std::max(1.0, margin));
  const std::string ranks = job.ranks_per_host > 1 ? concat(" for ", job.ranks_per_host, " ranks") : "";
  if (judged.device > capacity.device) return phrase(shown.device, "memory on each GPU", capacity.device);
  if (judged.host > capacity.host) {
    const bool swaps_to_memory = capacity.disk_is_memory && judged.disk > 0;
    return phrase(shown.host, concat("host memory", ranks, swaps_to_memory ? " (nvme_path is a tmpfs)" : ""),
                  capacity.host);
  }
  if (judged.disk > capacity.disk) {
    return phrase(shown.disk, concat("space in ", capacity.swap_folder, ranks), capacity.disk);
  }
  return std::nullopt;
}

std::optional<Choice> fastest_that_fits(const Inventory& model, const Job& job, const Capacity& capacity) {
  std::optional<Choice> fastest;
  double least_seconds = 0;
  for (const Choice& layout : layouts_for(model, job, capacity)) {
    // The time estimate reads only the model state's placement, which is the same for every micro-batch size.
    const Footprint smallest = predict(model, with_micro_batch(layout.job, 1, true), capacity);
    if (find_shortage(smallest, job, capacity, kAdviceMargin)) continue;
    for (const bool checkpointing : {false, true}) {
      for (const int64_t size : micro_batches_for(model, job)) {
        Choice choice{with_micro_batch(layout.job, size, checkpointing), smallest, layout.changes_offload};
        const double seconds = seconds_per_step(model, choice);
        if (fastest && seconds >= least_seconds) continue;
        choice.footprint = predict(model, choice.job, capacity);
        if (find_shortage(choice.footprint, job, capacity, kAdviceMargin)) continue;
        fastest = std::move(choice);
        least_seconds = seconds;
      }
    }
  }
  return fastest;
}

int64_t fitting_micro_batch_tokens(const Inventory& model, const Job& job, const Capacity& capacity) {
  const std::vector<int64_t> sizes = micro_batches_for(model, job);
  return *std::find_if(sizes.begin(), sizes.end() - 1, [&](int64_t size) {
    const Job smaller = with_micro_batch(job, size, false);
    return !find_shortage(predict(model, smaller, capacity), smaller, capacity, kAdviceMargin);
  });
}

Json ds_config_for(const Choice& choice, const config::TrainFlags& flags) {
  const config::TrainSettings& settings = choice.job.settings;
  // Passing any config changes the default dtype, so the dtype must be stated.
  Json config = {{"bf16", {{"enabled", settings.dtype == DType::Bf16}}}};
  if (settings.dtype == DType::Fp16) config = {{"fp16", {{"enabled", true}}}};
  if (flags.config) config = config::read_config(*flags.config);
  if (!settings.batch_tokens) {
    config["train_micro_batch_size_per_gpu"] = settings.micro_batch;
    config["gradient_accumulation_steps"] = settings.grad_accum;
  }
  Json& zero = config["zero_optimization"];
  if (!zero.is_object()) zero = Json::object();
  zero["stage"] = settings.zero_stage;
  if (choice.changes_offload) write_offload(settings.offload, zero);
  return config;
}

std::string explain_no_fit(const Inventory& model, const Job& job, const Capacity& capacity) {
  constexpr int kMostRanks = 1 << 16;
  std::string text = concat("No stage, micro-batch or offload makes it fit: with the least memory it needs ",
                            least_shortage(model, job, capacity).value_or("less"), ". ");
  for (Job larger = job; larger.ranks <= kMostRanks / 2;) {
    larger.ranks *= 2;
    if (least_shortage(model, larger, capacity)) continue;
    text += concat("It would fit on ", larger.ranks / job.ranks_per_host, " such hosts. ");
    break;
  }
  return concat(text, "--lora-rank, --quantize with it, --freeze and ",
                job.sampling ? "a lower --generations or --max-new-tokens" : "a shorter --seq-len",
                " need less.");
}

}  // namespace shoal::memory
