#include <unistd.h>

#include <cstdlib>
#include <string_view>

namespace {

// This scans environ itself. secure_getenv would hide every variable from a program that has a capability,
// such as for serving on port 443.
char* find_variable(std::string_view name) {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with(name) && text.substr(name.size()).starts_with('=')) return *entry + name.size() + 1;
  }
  return nullptr;
}

}  // namespace

// By default an idle GNU OpenMP thread spins for about ten milliseconds. When other programs want the same
// cores, it wastes its time slice waiting for a descheduled thread, and a job slows down many times over.
// 3,000 spins, about 0.1 ms, still cover the gap between two parallel loops.
//
// The runtime has no API for this setting, and reads the environment before any code here runs. The program
// therefore overrides getenv to supply a default.
extern "C" char* getenv(const char* name) noexcept {
  static char spin_count[] = "3000";  // NOLINT(modernize-avoid-c-arrays): it is used before constructors run.
  char* value = find_variable(name);
  const bool is_left_to_us = value == nullptr && std::string_view(name) == "GOMP_SPINCOUNT" &&
                             find_variable("OMP_WAIT_POLICY") == nullptr;
  return is_left_to_us ? spin_count : value;
}
