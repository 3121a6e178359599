#include "shoal/frontends/launch/report.h"

#include <sys/mman.h>
#include <unistd.h>

#include <sstream>

#include "shoal/core/log.h"
#include "shoal/core/strings.h"

namespace shoal::launch {
namespace {

// It holds "PID DESCRIPTOR". A rank's children inherit it too, but their parent is not that PID.
constexpr const char* kVariable = "SHOAL_LAUNCHER";

std::optional<int> inherited_descriptor() {
  pid_t launcher = 0;
  int descriptor = -1;
  std::istringstream value(environment(kVariable).value_or(""));
  if (value >> launcher >> descriptor && launcher == ::getppid()) return descriptor;
  return std::nullopt;
}

}  // namespace

Failure failure_from(const std::exception& error) {
  return {.message = error.what(),
          .exit_code = dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : 1,
          .lost_peer = dynamic_cast<const PeerLost*>(&error) != nullptr};
}

ReportFile::ReportFile() : file_(::memfd_create("shoal-report", MFD_CLOEXEC)) {
  if (!file_) fail("cannot start a rank: ", errno_text());
}

std::pair<std::string, std::string> ReportFile::variable() const {
  return {kVariable, concat(::getpid(), " ", descriptor())};
}

std::optional<Failure> ReportFile::read() const {
  std::istringstream report(read_file(concat("/proc/self/fd/", descriptor())));
  Failure failure;
  Clock::rep ticks = 0;
  if (!(report >> failure.exit_code >> failure.lost_peer >> ticks)) return std::nullopt;
  failure.time = Clock::time_point(Clock::duration(ticks));
  std::getline(report.ignore(), failure.message, '\0');
  return failure;
}

bool has_launcher() { return inherited_descriptor().has_value(); }

int report_failure(const std::exception& error) {
  const Failure failure = failure_from(error);
  const std::optional<int> descriptor = inherited_descriptor();
  const std::string report = concat(failure.exit_code, " ", failure.lost_peer, " ",
                                    failure.time.time_since_epoch().count(), " ", failure.message, '\0');
  if (!descriptor || ::write(*descriptor, report.data(), report.size()) != std::ssize(report)) {
    mute_log(false);  // This may be the only rank that knows the cause.
    log_line(concat("error: ", failure.message));
  }
  return failure.exit_code;
}

}  // namespace shoal::launch
