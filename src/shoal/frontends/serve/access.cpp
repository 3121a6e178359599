#include "shoal/frontends/serve/access.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <array>

#include "shoal/core/rank_environment.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/serve/api_error.h"

namespace shoal::serve {
namespace {

// The wildcard does not cover Authorization. Chrome needs the last header before a public page reaches a LAN.
constexpr std::string_view kPreflightHeaders =
    "Access-Control-Allow-Methods: GET, POST\r\n"
    "Access-Control-Allow-Headers: Authorization, Content-Type, *\r\n"
    "Access-Control-Max-Age: 600\r\n"
    "Access-Control-Allow-Private-Network: true";

bool is_made_of(std::string_view text, std::string_view punctuation) {
  return !text.empty() && std::ranges::all_of(text, [&](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9') ||
           punctuation.find(letter) != std::string_view::npos;
  });
}

std::optional<std::string> standard_address(int family, const std::string& text) {
  in6_addr address{};
  std::array<char, INET6_ADDRSTRLEN> spelling{};
  if (::inet_pton(family, text.c_str(), &address) != 1) return std::nullopt;
  return ::inet_ntop(family, &address, spelling.data(), spelling.size());
}

// A connection to the unspecified address goes to loopback too.
bool leads_to_loopback(std::string_view address) {
  return address.starts_with("127.") || address.starts_with("[::ffff:127.") || address == "[::1]" ||
         address == "0.0.0.0" || address == "[::]";
}

// Nobody outside a network can register these names, which containers and clusters give their services.
bool is_private_name(std::string_view name) {
  constexpr std::array kSuffixes = {".local", ".internal", ".home.arpa", ".svc"};
  return name.find('.') == std::string_view::npos ||
         std::ranges::any_of(kSuffixes, [&](const char* suffix) { return name.ends_with(suffix); });
}

// The fully qualified name may need a DNS query, and only other machines use it.
std::vector<std::string> machine_names(bool with_full_name) {
  const std::string name = host_name();
  std::vector<std::string> names = {"localhost", to_lower(name)};
  const addrinfo hints{.ai_flags = AI_CANONNAME};
  if (addrinfo* found = nullptr;
      with_full_name && ::getaddrinfo(name.c_str(), nullptr, &hints, &found) == 0) {
    names.push_back(to_lower(found->ai_canonname));
    ::freeaddrinfo(found);
  }
  return names;
}

HttpResponse forbidden(std::string_view header, std::string_view value, std::string_view flag) {
  constexpr size_t kLongest = 300;
  return error_response(
      {403, concat("the ", header, " \"", value.substr(0, kLongest),
                   "\" is not this server's own; to allow it, start the server with ", flag)});
}

}  // namespace

Access::Access(const AccessOptions& options, const std::string& host, int port, bool is_loopback)
    : port_(port), is_loopback_(is_loopback), own_names_(machine_names(!is_loopback)) {
  if (const std::optional<Authority> given = read_authority(host)) own_names_.push_back(given->name);
  for (const std::string& text : options.hosts) {
    const bool is_pattern = text.starts_with("*.");
    std::optional<Authority> allowed =
        text == "*" ? Authority{.name = text} : read_authority(text.substr(is_pattern ? 2 : 0));
    require(allowed.has_value(), "--allowed-hosts has \"", text,
            "\"; write a name or an address, as in gpu7, *.example.com or [fd00::7], or * for any");
    if (is_pattern) allowed->name.insert(0, "*.");
    hosts_.push_back(*allowed);
  }
  for (const std::string& text : options.origins) {
    const std::optional<std::string> allowed = text == "*" ? text : standard_origin(text);
    require(allowed.has_value(), "--allowed-origins has \"", text,
            "\"; write a scheme and a host without a path, as in http://localhost:3000, or * for any");
    origins_.push_back(*allowed);
  }
}

std::optional<Access::Authority> Access::read_authority(std::string_view text) {
  Authority authority;
  if (const size_t colon = text.rfind(':'); colon != std::string_view::npos && !text.ends_with(']')) {
    authority.port = parse_number<uint16_t>(text.substr(colon + 1));
    if (!authority.port) return std::nullopt;
    text = text.substr(0, colon);
  }
  std::string name = to_lower(text);
  if (name.starts_with('[') && name.ends_with(']')) {
    // A link-local address may end with the client's interface, as in "%eth0".
    const size_t end = std::min(name.find('%'), name.size() - 1);
    const std::optional<std::string> address = standard_address(AF_INET6, name.substr(1, end - 1));
    if (!address) return std::nullopt;
    return Authority{concat('[', *address, ']'), authority.port, true};
  }
  if (name.ends_with('.')) name.pop_back();
  if (!is_made_of(name, "-._")) return std::nullopt;
  return Authority{name, authority.port, standard_address(AF_INET, name).has_value()};
}

// Normalizes an origin as a browser writes it. "null" is the origin of a local file, but any page can use it.
std::optional<std::string> Access::standard_origin(std::string_view text) {
  std::string origin = to_lower(text);
  if (origin == "null" || origin == "file://") return origin;
  const size_t cut = origin.find("://");
  const std::string scheme = origin.substr(0, cut);
  if (cut == std::string::npos || !is_made_of(scheme, "+-.")) return std::nullopt;
  std::string_view rest = std::string_view(origin).substr(cut + 3);
  if (rest.ends_with('/')) rest.remove_suffix(1);
  const std::optional<Authority> host = read_authority(rest);
  if (!host) return std::nullopt;
  const bool is_usual_port =
      (scheme == "http" && host->port == 80) || (scheme == "https" && host->port == 443);
  return concat(scheme, "://", host->name, host->port && !is_usual_port ? concat(':', *host->port) : "");
}

// Any port is accepted, because tunnels and containers change it. A server that is open to other machines
// cannot know what they call it, so it accepts whatever DNS rebinding cannot use: addresses and private
// names.
bool Access::is_own_host(const Authority& host) const {
  if (host.is_address) return !is_loopback_ || leads_to_loopback(host.name);
  return std::ranges::count(own_names_, host.name) > 0 || (!is_loopback_ && is_private_name(host.name));
}

bool Access::is_listed_host(const Authority& host) const {
  return std::ranges::any_of(hosts_, [&](const Authority& allowed) {
    const bool matches = allowed.name.starts_with('*') ? host.name.ends_with(allowed.name.substr(1))
                                                       : host.name == allowed.name;
    return matches && (!allowed.port || allowed.port == host.port.value_or(80));
  });
}

// A request without a Host header is not from a browser. A repeated header fails to parse here.
bool Access::is_allowed_host(const HttpRequest& head) const {
  if (!head.host) return true;
  const std::optional<Authority> host = read_authority(*head.host);
  return host && (is_own_host(*host) || is_listed_host(*host));
}

// Returns whether the page was served from this server's own address. The Host has already been accepted.
bool Access::is_own_origin(const HttpRequest& head) const {
  const std::optional<std::string> origin = standard_origin(*head.origin);
  if (!origin) return false;
  for (const char* name : {"localhost", "127.0.0.1", "[::1]"}) {
    if (is_loopback_ && origin == standard_origin(concat("http://", name, ':', port_))) return true;
  }
  if (!head.host) return false;
  if (origin == standard_origin("http://" + *head.host)) return true;
  // Only a proxy can add TLS.
  return origin == standard_origin("https://" + *head.host) && is_listed_host(*read_authority(*head.host));
}

const std::string* Access::find_listed_origin(const HttpRequest& head) const {
  if (!head.origin) return nullptr;
  const std::optional<std::string> origin = standard_origin(*head.origin);
  const auto found = std::ranges::find_if(
      origins_, [&](const std::string& allowed) { return allowed == "*" || allowed == origin; });
  return found == origins_.end() ? nullptr : &*found;
}

std::optional<HttpResponse> Access::precheck(const HttpRequest& head) const {
  if (!is_allowed_host(head)) return forbidden("Host", *head.host, "--allowed-hosts");
  if (!head.origin) return std::nullopt;
  if (find_listed_origin(head) == nullptr && !is_own_origin(head)) {
    return forbidden("Origin", *head.origin, "--allowed-origins");
  }
  if (head.method != "OPTIONS") return std::nullopt;
  return HttpResponse{.content_type = "text/plain", .header = kPreflightHeaders};
}

// The origin is echoed in its normalized form, so a client's own bytes never reach a header.
std::string Access::cors_headers(const HttpRequest& head) const {
  if (!head.origin || !is_allowed_host(head)) return "";
  const std::string* listed = find_listed_origin(head);
  if (listed == nullptr && !is_own_origin(head)) return "";
  return concat("Access-Control-Allow-Origin: ", listed != nullptr ? *listed : *standard_origin(*head.origin),
                "\r\nAccess-Control-Expose-Headers: Retry-After\r\nVary: Origin\r\n");
}

// Browsers send Sec-Fetch-Site only to loopback or over TLS, and a page can suppress Referer. It cannot
// change User-Agent without revealing its origin.
bool may_hide_origin(const HttpRequest& head) {
  if (head.origin) return false;
  if (head.fetch_site) return head.fetch_site != "none" && head.fetch_site != "same-origin";
  return head.referer || head.user_agent.value_or("").starts_with("Mozilla/");
}

}  // namespace shoal::serve
