#include "shoal/backend/accelerator/detection.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "shoal/core/rank_environment.h"
#include "shoal/core/strings.h"

namespace shoal::accelerator {
namespace {

std::atomic<int> requested_gpu = -1;

template <typename Accepts>
bool has_entry(const fs::path& folder, const Accepts& accepts) {
  std::error_code missing;
  return std::ranges::any_of(fs::directory_iterator(folder, missing), [&](const fs::directory_entry& entry) {
    return accepts(entry.path().filename().string());
  });
}

bool has_nvidia_gpu(const fs::path& root) {
  const char* shown = std::getenv("CUDA_VISIBLE_DEVICES");
  if (shown != nullptr && (*shown == '\0' || *shown == '-')) return false;
  // Under WSL the driver has a library but no device file of its own.
  return fs::exists(root / "usr/lib/wsl/lib/libcuda.so.1") ||
         has_entry(root / "dev", [](const std::string& name) {
           return name.starts_with("nvidia") && name.size() > 6 && std::isdigit(name[6]) != 0;
         });
}

// An integrated GPU, which has a fixed PCI address, is used only if the user asks for it.
bool has_discrete_intel_gpu(const fs::path& root) {
  return has_entry(root / "dev/dri", [&](const std::string& name) {
    const fs::path device = root / "sys/class/drm" / name / "device";
    return name.starts_with("renderD") && fs::exists(device / "vendor") &&
           read_file(device / "vendor").starts_with("0x8086") &&
           fs::canonical(device).filename() != "0000:00:02.0";
  });
}

}  // namespace

bool is_visible(const std::string& kind, const fs::path& root) {
  return kind == "cuda" ? has_nvidia_gpu(root) : has_discrete_intel_gpu(root);
}

std::optional<std::string> visible_kind(const fs::path& root) {
  for (const char* kind : kGpuKinds) {
    if (is_visible(kind, root)) return kind;
  }
  return std::nullopt;
}

Choice choose_kind(const fs::path& root) {
  for (const char* variable : {"SHOAL_ACCELERATOR", "DS_ACCELERATOR"}) {
    const std::optional<std::string> asked = environment(variable);
    if (!asked) continue;
    const std::string kind = to_lower(*asked);
    require(kind == "cpu" || std::ranges::count(kGpuKinds, kind) == 1 || fs::exists(Module::path_of(kind)),
            variable, " is \"", *asked, "\"; use cpu, cuda or xpu");
    return {kind, concat(variable, " is \"", *asked, "\"")};
  }
  if (const auto kind = visible_kind(root)) return {*kind, "such a GPU is visible"};
  return {"cpu", "no GPU is visible"};
}

LoadedVendor load_vendor(const std::string& kind) {
  if (const fs::path reason = Module::path_of(kind).replace_extension(".missing"); fs::exists(reason)) {
    const std::string text = read_file(reason);  // CMake wrote it.
    reject("this build has no ", kind, " part, since ", text.substr(0, text.find('\n')));
  }
  require(fs::exists(Module::path_of(kind)), "this build has no ", kind, " part. Install a torch for ", kind,
          " and its compiler, and run ./run build; docs/accelerators.md has the steps");
  const Module module(kind);
  auto* const entry = module.find<Vendor*()>("shoal_vendor");
  require(entry != nullptr, Module::path_of(kind), " is not an accelerator; use cpu, cuda or xpu");
  Vendor& vendor = *entry();
  return {module, vendor, vendor.devices()};
}

void ask_for_gpu(int index) { requested_gpu = index; }

int gpu_index(int count) {
  if (const int index = requested_gpu; index >= 0) {
    require(index < count, "args.device_rank or LOCAL_RANK names GPU ", index, ", but only ", count,
            " are visible");
    return index;
  }
  const RankInfo rank = rank_from_environment().value_or(RankInfo());
  // A launcher may make only one GPU visible to each rank. Most then set LOCAL_RANK to 0, but Slurm does not.
  const bool is_shown_by_slurm = count == 1 && environment("SLURM_LOCALID") && !environment("LOCAL_RANK");
  require(!rank.knows_host || rank.local_rank < count || is_shown_by_slurm, "there are ", rank.local_size,
          " ranks on this host but ", count,
          " GPUs. Start one rank for each, or set LOCAL_RANK=0 if each rank sees only its own");
  return rank.local_rank % count;
}

}  // namespace shoal::accelerator
