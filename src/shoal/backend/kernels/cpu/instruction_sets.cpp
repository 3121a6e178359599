#include <hwy/targets.h>

#include "shoal/backend/kernels/cpu/cpu_kernels.h"
#include "shoal/core/error.h"

namespace shoal::kernels {
namespace {

// Read once, since forcing a target changes what Highway reports as supported.
const std::vector<int64_t>& targets() {
  static const std::vector<int64_t> supported = hwy::SupportedAndGeneratedTargets();
  return supported;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const int64_t target : targets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void force_instruction_set(std::string_view name) {
  for (const int64_t target : targets()) {
    if (name == hwy::TargetName(target)) return hwy::SetSupportedTargetsForTest(target);
  }
  fail("this CPU has no instruction set ", name);
}

}  // namespace shoal::kernels
