#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/core/file.h"

namespace shoal::launch {

// This is more than any host needs, and keeps a typo from filling the process table.
inline constexpr int kMaxSlots = 1024;

struct Host {
  std::string name;
  std::vector<int> slots;  // Ascending. One rank runs in each slot.

  bool operator==(const Host&) const = default;
};

// Returns a host with the slots 0 to count - 1.
Host host_with_slots(std::string name, int count);

// Reads lines of the form "NAME slots=N".
std::vector<Host> read_hostfile(const fs::path& file);

// The values of the flags with these names.
struct Selection {
  std::string include;  // As in "a@b:0,2".
  std::string exclude;
  std::optional<int> num_nodes;
  std::optional<int> num_gpus;

  bool names_slots() const { return (include + exclude).find(':') != std::string::npos; }
};

// Applies the selection, keeping the order of `hosts`.
std::vector<Host> select_hosts(std::vector<Host> hosts, const Selection& selection);

// Counts the ranks on the first `count` hosts, or on all.
int count_ranks(const std::vector<Host>& hosts, size_t count = SIZE_MAX);

}  // namespace shoal::launch
