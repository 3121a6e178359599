// Says what this build can use on this machine, and why not the rest.
#include <torch/version.h>

#include <iostream>

#include "shoal/backend/accelerator/detection.h"
#include "shoal/backend/comm/device_backend.h"
#include "shoal/backend/comm/world.h"
#include "shoal/backend/kernels/cpu/cpu_kernels.h"
#include "shoal/core/resources.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/cli/commands.h"

namespace shoal::cli {
namespace {

std::string describe_gpus(const std::string& kind) {
  try {
    const accelerator::LoadedVendor loaded = accelerator::load_vendor(kind);
    loaded.vendor.select(0);
    std::vector<std::string_view> dtypes;
    for (const DType dtype : loaded.vendor.capabilities().dtypes) dtypes.push_back(name_of(dtype));
    const comm::DeviceBackend* backend = comm::backend_of(loaded.module);
    return concat(join(loaded.devices), "; ", format_bytes(loaded.vendor.memory().total), " on the first; ",
                  join(dtypes), "; collectives ",
                  backend == nullptr ? "through the host" : "by " + backend->name());
  } catch (const InputError& error) {
    return concat("not usable (", accelerator::is_visible(kind) ? "one is" : "none is",
                  " visible): ", error.what());
  }
}

void report() {
  const accelerator::Choice choice = accelerator::choose_kind();
  std::cout << "shoal " << SHOAL_VERSION << ", built against torch " << TORCH_VERSION << "\n"
            << "accelerator: " << choice.kind << ", because " << choice.reason << "\n"
            << "cpu: " << threads_for_rank({}) << " threads; " << format_bytes(available_bytes())
            << " available; fp32, fp16, bf16\n"
            << "instruction sets, best first: " << join(kernels::instruction_sets()) << "\n";
  std::vector<std::string> kinds(accelerator::kGpuKinds.begin(), accelerator::kGpuKinds.end());
  if (choice.kind != "cpu" && std::ranges::count(kinds, choice.kind) == 0) kinds.push_back(choice.kind);
  for (const std::string& kind : kinds) std::cout << kind << ": " << describe_gpus(kind) << "\n";
  for (const auto& [name, state] : comm::describe_transports()) std::cout << name << ": " << state << "\n";
}

}  // namespace

void add_report(CLI::App& app) {
  app.add_subcommand("report", "Say which devices, instruction sets and transports are usable")
      ->callback(report);
}

}  // namespace shoal::cli
