#pragma once

#include <exception>

namespace shoal::launch {

// For main(): hands the error to the launcher, or prints "error: ..." if this process has no launcher of
// ours. Returns the exit code: 2 for an InputError, else 1.
int report_failure(const std::exception& error);

}  // namespace shoal::launch
