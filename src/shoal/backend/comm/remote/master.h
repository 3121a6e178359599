#pragma once

#include <chrono>
#include <string>

#include "shoal/core/file.h"

// TCP connections to MASTER_ADDR, for the few bytes that ranks exchange before they have a transport.
namespace shoal::comm {

struct Master {
  std::string host;
  std::string port;

  // This does not resolve names, because a host's own name may resolve to loopback only on that host.
  bool is_loopback() const;

  // Returns false for a name that cannot be resolved yet.
  bool is_another_host() const;

  // Listens on all interfaces, unless the host is loopback.
  Descriptor listen() const;

  // Returns an empty descriptor if nobody answers within a second.
  Descriptor connect() const;
};

// Sets the timeout of each later connect, send and receive.
void set_socket_timeout(const Descriptor& socket, std::chrono::seconds timeout);

}  // namespace shoal::comm
