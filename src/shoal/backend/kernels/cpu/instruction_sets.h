#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shoal::kernels {

// The SIMD instruction sets that both this build and this CPU support, best first. Kernels use the best one.
std::vector<std::string> instruction_sets();

// Makes every kernel use the named one. It must not be called while a kernel runs.
void force_instruction_set(std::string_view name);

}  // namespace shoal::kernels
