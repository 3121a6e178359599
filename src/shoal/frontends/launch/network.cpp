#include "shoal/frontends/launch/network.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <memory>

#include "shoal/core/rank_environment.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/launch/routes.h"
#include "shoal/frontends/launch/text.h"

namespace shoal::launch {
namespace {

bool is_own_address(const std::string& name) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return false;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  for (const ifaddrs* link = first; link != nullptr; link = link->ifa_next) {
    std::array<char, NI_MAXHOST> text{};
    if (link->ifa_addr == nullptr) continue;
    const socklen_t size = link->ifa_addr->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    if (::getnameinfo(link->ifa_addr, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
      continue;
    }
    if (name == text.data()) return true;
  }
  return false;
}

}  // namespace

ReservedPort::ReservedPort() : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{.sin_family = AF_INET};
  socklen_t size = sizeof(address);
  const int yes = 1;
  // SO_REUSEADDR is set after binding, or the port might be one that another job has reserved.
  if (!socket_ || ::bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      ::getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      ::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) != 0) {
    fail("cannot find a free port: ", errno_text(), "; give --master_port");
  }
  number_ = ntohs(address.sin_port);
}

bool is_this_host(const std::string& name) {
  const std::string wanted = to_lower(name);
  const std::string own = to_lower(host_name());
  return wanted == "localhost" || wanted == own || own.starts_with(wanted + ".") || is_own_address(wanted);
}

std::string resolve_ssh_host(const std::string& host, const std::vector<std::string>& ssh_flags) {
  const std::string line = concat("ssh -G ", shell_line(ssh_flags), " ", shell_line({host}), " 2>/dev/null");
  // NOLINTNEXTLINE(bugprone-command-processor): every word is quoted.
  const std::unique_ptr<FILE, int (*)(FILE*)> output(::popen(line.c_str(), "re"), ::pclose);
  std::string settings;
  for (int letter = 0; output && (letter = std::fgetc(output.get())) != EOF;) {
    settings += static_cast<char>(letter);
  }
  constexpr std::string_view kKey = "hostname ";
  for (const std::string_view setting : split(settings, '\n')) {
    if (setting.starts_with(kKey)) return std::string(setting.substr(kKey.size()));
  }
  return host;
}

}  // namespace shoal::launch
