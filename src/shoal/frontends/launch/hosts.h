#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/core/file.h"

namespace shoal::launch {

// Far beyond any host, but a slip of the finger does not fill the process table.
inline constexpr int kMaxSlots = 1024;

struct Host {
  std::string name;
  std::vector<int> slots;  // Rising; a rank runs in each.

  bool operator==(const Host&) const = default;
};

// Slots 0 to count - 1.
Host host_with_slots(std::string name, int count);

// Lines of "NAME slots=N".
std::vector<Host> read_hostfile(const fs::path& file);

// The flags of these names.
struct Selection {
  std::string include;  // "a@b:0,2"
  std::string exclude;
  std::optional<int> num_nodes;
  std::optional<int> num_gpus;

  bool names_slots() const { return (include + exclude).find(':') != std::string::npos; }
};

// Keeps the order of `hosts`.
std::vector<Host> select_hosts(std::vector<Host> hosts, const Selection& selection);

// The ranks on the first `count` hosts, or on all.
int count_ranks(const std::vector<Host>& hosts, size_t count = SIZE_MAX);

}  // namespace shoal::launch
