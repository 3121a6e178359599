#pragma once

#include <string>
#include <vector>

#include "shoal/core/file.h"

namespace shoal::launch {

// Reserves a free TCP port by binding it without listening, so that the system assigns it to nobody else. A
// server can still bind it by number with SO_REUSEADDR, as torch.distributed does.
class ReservedPort {
 public:
  ReservedPort();

  int number() const { return number_; }

 private:
  Descriptor socket_;
  int number_ = 0;
};

// Compares `name` with this host's own names and addresses, without asking a name server.
bool is_this_host(const std::string& name);

// Returns the address that ssh would connect to, without connecting. `host` may be an alias or name a user.
std::string resolve_ssh_host(const std::string& host, const std::vector<std::string>& ssh_flags);

}  // namespace shoal::launch
