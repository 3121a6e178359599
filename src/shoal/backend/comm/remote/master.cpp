#include "shoal/backend/comm/remote/master.h"

#include <netdb.h>
#include <sys/socket.h>

#include <functional>
#include <memory>

#include "shoal/core/error.h"

namespace shoal::comm {
namespace {

// Returns a socket for the first of the host's addresses for which `use` succeeds, if there is one.
Descriptor first_socket(const std::string& host, const std::string& port,
                        const std::function<bool(const Descriptor&, const addrinfo&)>& use) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), port.c_str(), &wanted, &found) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(found, ::freeaddrinfo);
  for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
    Descriptor socket(::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (socket && use(socket, *address)) return socket;
  }
  return {};
}

bool bind_to(const Descriptor& socket, const addrinfo& address) {
  return ::bind(socket.get(), address.ai_addr, address.ai_addrlen) == 0;
}

// SO_REUSEADDR is needed because the launcher may have reserved the port, and torch's store may take it next.
bool listen_on(const Descriptor& socket, const addrinfo& address) {
  const int yes = 1, no = 0;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof(no));
  return bind_to(socket, address) && ::listen(socket.get(), SOMAXCONN) == 0;
}

}  // namespace

bool Master::is_loopback() const {
  return host == "localhost" || host == "::1" || host == "0.0.0.0" || host.starts_with("127.");
}

// Only this host's own addresses can be bound.
bool Master::is_another_host() const {
  return first_socket(host, "0", [](auto&&...) { return true; }) && !first_socket(host, "0", bind_to);
}

Descriptor Master::listen() const {
  Descriptor socket = first_socket(is_loopback() ? host : "::", port, listen_on);
  if (!socket && !is_loopback()) socket = first_socket("0.0.0.0", port, listen_on);
  if (!socket) reject("rank 0 cannot listen on port ", port, ": ", errno_text(), "; set a free MASTER_PORT");
  return socket;
}

Descriptor Master::connect() const {
  return first_socket(host, port, [](const Descriptor& socket, const addrinfo& address) {
    set_socket_timeout(socket, std::chrono::seconds(1));
    return ::connect(socket.get(), address.ai_addr, address.ai_addrlen) == 0;
  });
}

void set_socket_timeout(const Descriptor& socket, std::chrono::seconds timeout) {
  const timeval limit{.tv_sec = timeout.count()};
  for (const int direction : {SO_SNDTIMEO, SO_RCVTIMEO}) {
    ::setsockopt(socket.get(), SOL_SOCKET, direction, &limit, sizeof(limit));
  }
}

}  // namespace shoal::comm
