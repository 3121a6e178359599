#pragma once

#include <array>
#include <optional>
#include <string>

#include "shoal/backend/accelerator/vendor.h"
#include "shoal/core/module.h"

// Which kind of device to use, and whether it can be.
namespace shoal::accelerator {

// In the order of preference.
inline constexpr std::array kGpuKinds = {"cuda", "xpu"};

// Whether the system has a GPU of that kind that the user has not hidden. It needs no driver library. /dev
// and /sys are looked for under `root`.
bool is_visible(const std::string& kind, const fs::path& root = "/");

// The first kind that is.
std::optional<std::string> visible_kind(const fs::path& root = "/");

struct Choice {
  std::string kind;    // "cpu", or the name of a vendor's module.
  std::string reason;  // Completes "because ...".
};

// SHOAL_ACCELERATOR, or DS_ACCELERATOR, or the first kind of GPU that is visible, or else the CPU.
Choice choose_kind(const fs::path& root = "/");

struct LoadedVendor {
  Module module;
  Vendor& vendor;
  std::vector<std::string> devices;  // At least one.
};

// An InputError gives the reason and the remedy if that kind is not usable.
LoadedVendor load_vendor(const std::string& kind);

// Overrides the local rank as this rank's GPU index. It has no effect once device() has been called.
void ask_for_gpu(int index);

// Returns which of the `count` visible GPUs this rank uses. Throws an InputError if there are too few.
int gpu_index(int count);

}  // namespace shoal::accelerator
