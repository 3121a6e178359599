#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "shoal/core/file.h"

// How a rank tells the launcher why it failed: it writes to a nameless file that it inherited. Unlike a pipe,
// that never blocks and can be read after the rank has gone.
namespace shoal::launch {

using Clock = std::chrono::steady_clock;

struct Failure {
  std::string message;  // Empty if there is nothing to say.
  int exit_code = 1;
  bool lost_peer = false;  // It only follows from another rank's end.
  Clock::time_point time = Clock::now();
};

inline constexpr int kBadInput = 2;  // The exit code after an InputError.

Failure failure_from(const std::exception& error);

// The launcher's side, one for each rank.
class ReportFile {
 public:
  ReportFile();

  int descriptor() const { return file_.get(); }

  // The variable, with its value, that leads a child of this process to the file.
  std::pair<std::string, std::string> variable() const;

  std::optional<Failure> read() const;

 private:
  Descriptor file_;
};

// Whether our launcher started this very process.
bool has_launcher();

// For main(): hands the error to the launcher, or prints "error: ..." if this process has no launcher of
// ours. Returns the exit code: 2 for an InputError, else 1.
int report_failure(const std::exception& error);

}  // namespace shoal::launch
