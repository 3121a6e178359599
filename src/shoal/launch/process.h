#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shoal/base/file.h"

namespace shoal::launch {

struct Command {
  fs::path program;
  std::vector<std::string> arguments;  // From argv[0].
  std::vector<std::string> variables;  // "NAME=VALUE", laid over this process's environment.
  int inherited_descriptor = -1;
};

// A child that outlives neither this object nor the thread that made it, even if that is killed.
class Process {
 public:
  explicit Process(const Command& command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // Looks whether it has ended, and notes its memory if not.
  void poll();

  // Does nothing once it has ended.
  void signal(int number) const;

  // As waitpid gives it; nothing while it runs.
  std::optional<int> status() const { return status_; }

  int64_t last_resident_bytes() const { return resident_bytes_; }

 private:
  pid_t id_;
  std::optional<int> status_;
  int64_t resident_bytes_ = 0;
};

}  // namespace shoal::launch
