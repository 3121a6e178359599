#pragma once

#include <string>
#include <vector>

#include "shoal/core/file.h"

namespace shoal::launch {

// A free TCP port, which the system gives to no one else who asks for a free one while this lives. A server
// can still take it by number, with SO_REUSEADDR, as torch.distributed does. Nothing listens on it until
// then.
class ReservedPort {
 public:
  ReservedPort();

  int number() const { return number_; }

 private:
  Descriptor socket_;
  int number_ = 0;
};

// By this host's own names and addresses; no name server is asked.
bool is_this_host(const std::string& name);

// What ssh, given these flags, would connect to: `host` may be an alias or have a user's name. It does not
// connect.
std::string resolve_ssh_host(const std::string& host, const std::vector<std::string>& ssh_flags);

}  // namespace shoal::launch
