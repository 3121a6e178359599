#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shoal::kernels {

// Those that this build has kernels for and this CPU runs, best first. Kernels use the best.
std::vector<std::string> instruction_sets();

// Makes every kernel use one of them. Not while a kernel runs.
void force_instruction_set(std::string_view name);

}  // namespace shoal::kernels
