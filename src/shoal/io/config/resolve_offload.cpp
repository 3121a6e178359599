#include "shoal/io/config/resolver.h"

namespace shoal::config {
namespace {

constexpr std::string_view kOptimizerSection = "zero_optimization.offload_optimizer";
constexpr std::string_view kWeightsSection = "zero_optimization.offload_param";
constexpr std::string_view kZenFlowSection = "zero_optimization.zenflow";
constexpr std::string_view kNotOnDisk = "nothing of the kind is offloaded to nvme";

// In the order of Tier.
const std::vector<std::string> kDevices = {"none", "cpu", "nvme"};

std::string optimizer_key(std::string_view name) { return join_path(kOptimizerSection, name); }
std::string zenflow_key(std::string_view name) { return join_path(kZenFlowSection, name); }

// Empty unless the key is true.
MaybeSourced<bool> read_switch(ConfigFile& file, std::string_view key) {
  MaybeSourced<bool> given = file.read<bool>(key);
  if (given && given->value) return given;
  file.mark_unused(key, kTurnedOff);
  return std::nullopt;
}

// Empty if nothing is offloaded. `old_key` is the deprecated boolean that the section replaced.
MaybeSourced<std::string> read_device(ConfigFile& file, std::string_view section, std::string_view old_key) {
  const std::string key = join_path(section, "device");
  MaybeSourced<std::string> device = one_of(file.read<std::string>(key), kDevices);
  const MaybeSourced<bool> old = read_switch(file, old_key);
  if (old && device && device->value == "none") conflict(*device, *old);
  if (old && device) file.mark_unused(old_key, "the section's device replaces it");
  if (old && !device) return Sourced<std::string>{"cpu", old->source};
  if (device && device->value != "none") return device;
  file.mark_unused(key, kTurnedOff);
  return std::nullopt;
}

Placement resolve_placement(Resolver& resolver, std::string_view section,
                            const Sourced<std::string>& device) {
  ConfigFile& file = resolver.file();
  const std::string name = resolver.show(section.substr(section.rfind('.') + 1), device);
  Placement placement{.tier = enum_named<Tier>(kDevices, name)};
  resolver.fill(join_path(section, "pin_memory"), placement.pinned);
  const std::string path_key = join_path(section, "nvme_path");
  if (placement.tier != Tier::Disk) {
    file.mark_unused(path_key, kNotOnDisk);
    file.mark_unused(join_path(section, "buffer_count"), kNotOnDisk);
    return placement;
  }
  const MaybeSourced<std::string> folder = file.read<std::string>(path_key);
  require(folder && !folder->value.empty(), device.source, " is nvme, but ", path_key,
          " is not set; name a folder for the swap files there");
  placement.folder = resolver.show("nvme_path", *folder);
  return placement;
}

// Optimizer and weight offload share one buffer pool, so the larger buffer_count applies.
void resolve_buffer_count(Resolver& resolver, OffloadSettings& offload) {
  constexpr int64_t kFewest = 3;
  MaybeSourced<int64_t> largest;
  for (const auto& [section, tier] : {std::pair{kOptimizerSection, offload.optimizer.tier},
                                      std::pair{kWeightsSection, offload.weights.tier}}) {
    if (tier != Tier::Disk) continue;
    const auto count = resolver.file().read<int64_t>(join_path(section, "buffer_count"), {.high = 1024});
    if (count && (!largest || count->value > largest->value)) largest = count;
  }
  if (!largest) largest = Sourced<int64_t>{offload.disk.parts_in_flight, "default"};
  if (largest->value < kFewest) *largest = {kFewest, largest->source + ", raised to the fewest that overlap"};
  offload.disk.parts_in_flight = static_cast<int>(resolver.show("buffer_count", *largest));
}

void resolve_disk(Resolver& resolver, OffloadSettings& offload) {
  constexpr int64_t kPage = 4096;
  ConfigFile& file = resolver.file();
  if (offload.optimizer.tier != Tier::Disk && offload.weights.tier != Tier::Disk) {
    return file.mark_unused("aio", kNotOnDisk);
  }
  resolve_buffer_count(resolver, offload);
  Sourced<int64_t> block =
      resolver.choose("aio.block_size", offload.disk.block_bytes, {.low = 1, .high = 1 << 30});
  if (block.value % kPage != 0) {
    block = {(block.value / kPage + 1) * kPage, block.source + ", rounded up for direct I/O"};
  }
  offload.disk.block_bytes = resolver.show("block_size", block);
  const auto depth =
      resolver.choose<int64_t>("aio.queue_depth", offload.disk.queue_depth, {.low = 1, .high = 4096});
  offload.disk.queue_depth = static_cast<int>(resolver.show("queue_depth", depth));
}

void resolve_weights(Resolver& resolver, TrainSettings& settings) {
  constexpr std::string_view kOldKey = "zero_optimization.cpu_offload_param";
  ConfigFile& file = resolver.file();
  if (settings.zero_stage < 3) {
    for (const std::string_view key : {kWeightsSection, kOldKey}) {
      file.mark_unused(key, "only stage 3 offloads weights");
    }
  } else if (const MaybeSourced<std::string> device = read_device(file, kWeightsSection, kOldKey)) {
    settings.offload.weights = resolve_placement(resolver, kWeightsSection, *device);
  } else {
    file.mark_unused(kWeightsSection, kTurnedOff);
  }
}

void resolve_selection(Resolver& resolver, ZenFlowSettings& zenflow) {
  static const std::vector<std::string> strategies = {"step", "epoch"};
  ConfigFile& file = resolver.file();
  const std::string strategy_key = zenflow_key("select_strategy");
  const std::string interval_key = zenflow_key("select_interval");
  const MaybeSourced<std::string> strategy = one_of(file.read<std::string>(strategy_key), strategies);
  const MaybeSourced<int64_t> interval = file.read<int64_t>(interval_key, {.high = 1e9});
  if (interval && !strategy) {
    reject(interval->source, " is ", interval->value, ", but of what? Set select_strategy to step or epoch");
  }
  if (strategy && strategy->value == "step" && !interval) {
    reject(strategy->source, " is step; give the number of steps in select_interval");
  }
  zenflow.select_by_epoch =
      resolver.show("select_strategy", resolver.or_default(strategy, strategy_key, strategies[1])) == "epoch";
  zenflow.select_interval =
      resolver.show("select_interval", resolver.or_default(interval, interval_key, zenflow.select_interval));
  zenflow.strategy_given = strategy.has_value();
  if (zenflow.select_by_epoch) {
    resolver.fill_if_given(zenflow_key("steps_per_epoch"), zenflow.steps_per_epoch, {.high = 1e9});
  } else {
    file.mark_unused(zenflow_key("steps_per_epoch"), "select_strategy is step");
  }
  if (zenflow.select_interval == 0) {  // In DeepSpeed, 0 selects the columns only once.
    zenflow.select_interval = int64_t{1} << 62;
    zenflow.select_by_epoch = false;
  }
}

void resolve_update_interval(Resolver& resolver, ZenFlowSettings& zenflow) {
  const std::string key = zenflow_key("update_interval");
  if (const MaybeSourced<int64_t> interval = resolver.file().read<int64_t>(key, {.low = 1})) {
    zenflow.update_interval = resolver.show("update_interval", *interval);
    resolver.file().mark_unused(zenflow_key("auto_ratio"), "update_interval is a number");
  } else {
    resolver.show("update_interval", resolver.or_default<std::string>({}, key, "auto"));
    resolver.fill(zenflow_key("auto_ratio"), zenflow.auto_ratio, kFraction);
  }
}

void resolve_zenflow(Resolver& resolver, OffloadSettings& offload) {
  ZenFlowSettings& zenflow = offload.zenflow.emplace();
  resolver.fill(zenflow_key("topk_ratio"), zenflow.important_share, kFraction);
  resolve_selection(resolver, zenflow);
  resolve_update_interval(resolver, zenflow);
  resolver.fill(zenflow_key("full_warm_up_rounds"), zenflow.warm_up_steps);
  resolver.fill(zenflow_key("offload"), zenflow.offload_moments);
  resolver.fill(zenflow_key("overlap_step"), zenflow.overlap);
  const std::string cores_key = zenflow_key("pt_reserved_cores_perc");
  if (!zenflow.overlap) {
    resolver.file().mark_unused(cores_key, "without overlap_step there is no worker to share cores with");
  } else if (const MaybeSourced<double> reserved = resolver.file().read<double>(cores_key, kFraction)) {
    offload.worker_core_share = 1 - resolver.show("pt_reserved_cores_perc", *reserved);
  }
}

void check_zenflow(const TrainSettings& settings, const std::string& source) {
  const OffloadSettings& offload = settings.offload;
  const OptimizerKind kind = settings.optimizer.kind;
  require(kind != OptimizerKind::Muon, source,
          " cannot be used with Muon: orthogonalization mixes all the columns of a matrix, so some cannot be "
          "updated apart from the rest. Use AdamW, or offload_optimizer without zenflow");
  require(kind == OptimizerKind::AdamW || kind == OptimizerKind::Adam, source,
          " is defined only for Adam and AdamW; use one of those, or offload_optimizer without zenflow");
  require(offload.optimizer.tier != Tier::Disk && offload.weights.tier != Tier::Disk, source,
          " cannot be used with the device nvme, since every step updates some columns of every matrix; use "
          "cpu, or remove zenflow");
  require(offload.ratio == 1, source, " decides by itself what stays on the device, but ",
          optimizer_key("ratio"), " is ", number_text(offload.ratio), "; remove one");
}

void resolve_speculation(Resolver& resolver, const Sourced<bool>& request, OffloadSettings& offload) {
  offload.speculate = resolver.show("super_offload", request);
  if (const auto share = resolver.file().read<double>(optimizer_key("cpuadam_cores_perc"), kFraction)) {
    offload.worker_core_share = resolver.show("cpuadam_cores_perc", *share);
  }
}

}  // namespace

void resolve_offload(Resolver& resolver, TrainSettings& settings) {
  ConfigFile& file = resolver.file();
  OffloadSettings& offload = settings.offload;
  const MaybeSourced<bool> zenflow = read_switch(file, zenflow_key("enabled"));
  const MaybeSourced<bool> reflow = read_switch(file, "zero_optimization.reflow.enabled");
  const MaybeSourced<bool> super_offload = read_switch(file, optimizer_key("super_offload"));
  const MaybeSourced<bool>& speculation = reflow ? reflow : super_offload;
  if (zenflow && speculation) {
    reject(zenflow->source, " delays the host's update, and ", speculation->source,
           " starts it early; remove one");
  }

  MaybeSourced<std::string> device = read_device(file, kOptimizerSection, "zero_optimization.cpu_offload");
  if (const MaybeSourced<bool>& method = zenflow ? zenflow : speculation; method && !device) {
    device = Sourced<std::string>{"cpu", "implied by " + method->source};
  }
  if (device) {
    offload.optimizer = resolve_placement(resolver, kOptimizerSection, *device);
    resolver.fill(optimizer_key("ratio"), offload.ratio, kFraction);
  }
  resolve_weights(resolver, settings);
  resolve_disk(resolver, offload);
  if (speculation) resolve_speculation(resolver, *speculation, offload);
  if (zenflow) {
    check_zenflow(settings, zenflow->source);
    resolver.show("zenflow", *zenflow);
    resolve_zenflow(resolver, offload);
  }
  file.mark_unused(kOptimizerSection, device ? "super_offload is off" : kTurnedOff);
  file.mark_unused(kZenFlowSection, kTurnedOff);
}

}  // namespace shoal::config
