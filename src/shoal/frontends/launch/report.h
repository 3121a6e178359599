#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "shoal/core/file.h"

// A rank tells the launcher why it failed by writing to a memfd that it inherited. Unlike a pipe, that never
// blocks, and can be read after the rank has exited.
namespace shoal::launch {

using Clock = std::chrono::steady_clock;

struct Failure {
  std::string message;  // Empty if there is nothing to say.
  int exit_code = 1;
  bool lost_peer = false;  // It is only a consequence of another rank's failure.
  Clock::time_point time = Clock::now();
};

inline constexpr int kBadInput = 2;  // The exit code after an InputError.

Failure failure_from(const std::exception& error);

// The launcher's side of the report. There is one for each rank.
class ReportFile {
 public:
  ReportFile();

  int descriptor() const { return file_.get(); }

  // Returns the name and value of the environment variable through which a child finds the file.
  std::pair<std::string, std::string> variable() const;

  std::optional<Failure> read() const;

 private:
  Descriptor file_;
};

// Returns whether this process is a direct child of Shoal's launcher.
bool has_launcher();

// Sends main()'s error to the launcher, or prints it if there is none. Returns the exit code, which is 2 for
// an InputError and otherwise 1.
int report_failure(const std::exception& error);

}  // namespace shoal::launch
