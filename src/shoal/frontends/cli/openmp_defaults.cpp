#include <unistd.h>

#include <cstdlib>
#include <string_view>

namespace {

// glibc's other way to read a variable, secure_getenv, would hide them all from a program that has been given
// a capability, as for serving on port 443.
char* find_variable(std::string_view name) {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with(name) && text.substr(name.size()).starts_with('=')) return *entry + name.size() + 1;
  }
  return nullptr;
}

}  // namespace

// By default an idle thread of the GNU OpenMP runtime spins for some ten milliseconds. When other programs
// want the same cores, it spends its time slice on waiting for a thread that is not running, and a job takes
// many times its fair share. 3,000 spins, about 0.1 ms, still bridge the gap between one parallel loop and
// the next.
//
// The runtime has no call for this setting. It reads the environment as it is loaded, before any code here
// could change that, so the program answers for a variable that the user has left unset.
extern "C" char* getenv(const char* name) noexcept {
  static char spin_count[] = "3000";  // NOLINT(modernize-avoid-c-arrays): it is used before constructors run.
  char* value = find_variable(name);
  const bool is_left_to_us = value == nullptr && std::string_view(name) == "GOMP_SPINCOUNT" &&
                             find_variable("OMP_WAIT_POLICY") == nullptr;
  return is_left_to_us ? spin_count : value;
}
