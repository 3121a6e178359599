#pragma once

#include <chrono>
#include <string>

#include "shoal/core/file.h"

// TCP connections to rank 0, for the few bytes that ranks must trade before they have a transport.
namespace shoal::comm {

struct Master {
  std::string host;
  std::string port;

  // A host's own name may stand for a loopback address there and for another elsewhere, so it does not count.
  bool is_loopback() const;

  // False for a name that cannot be looked up yet.
  bool is_another_host() const;

  // On all interfaces, unless the host is loopback.
  Descriptor listen() const;

  // No descriptor if nobody answers within a second.
  Descriptor connect() const;
};

// Bounds each later connect, send and receive.
void set_socket_timeout(const Descriptor& socket, std::chrono::seconds timeout);

}  // namespace shoal::comm
