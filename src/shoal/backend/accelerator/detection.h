#pragma once

#include <array>
#include <optional>
#include <string>

#include "shoal/backend/accelerator/vendor.h"
#include "shoal/core/module.h"

// Chooses the kind of device and the GPU that this rank uses.
namespace shoal::accelerator {

// These are in order of preference.
inline constexpr std::array kGpuKinds = {"cuda", "xpu"};

// Returns whether a GPU of that kind exists and the user has not hidden it. It reads /dev and /sys under
// `root`, and needs no driver library.
bool is_visible(const std::string& kind, const fs::path& root = "/");

// Returns the first of kGpuKinds that is visible.
std::optional<std::string> visible_kind(const fs::path& root = "/");

struct Choice {
  std::string kind;    // "cpu", or the name of a vendor's module.
  std::string reason;  // Completes "because ...".
};

// Follows SHOAL_ACCELERATOR or DS_ACCELERATOR if set. Otherwise it picks a visible GPU, or else the CPU.
Choice choose_kind(const fs::path& root = "/");

struct LoadedVendor {
  Module module;
  Vendor& vendor;
  std::vector<std::string> devices;  // At least one.
};

// Throws an InputError with the reason and the remedy if that kind is not usable.
LoadedVendor load_vendor(const std::string& kind);

// Overrides the local rank as this rank's GPU index. It has no effect once device() has been called.
void ask_for_gpu(int index);

// Returns which of the `count` visible GPUs this rank uses. Throws an InputError if there are too few.
int gpu_index(int count);

}  // namespace shoal::accelerator
