#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/frontends/serve/http.h"

namespace shoal::serve {

// Beyond the server's own. "*" stands for any.
struct AccessOptions {
  std::vector<std::string> origins;  // As in "https://chat.example.com".
  std::vector<std::string> hosts;    // As in "gpu7", "gpu7:8000" or "*.example.com".
};

// Keeps web pages away from the server. A browser sends requests for any page that it shows, even to
// loopback. It names the page in Origin, unless the page's owner has pointed the page's own name at this
// machine (DNS rebinding), and then that name is in Host.
class Access {
 public:
  // `host` is as the user gave it, and `port` is the one that was taken. A malformed option is an InputError.
  Access(const AccessOptions& options, const std::string& host, int port, bool is_loopback);

  // A 403 for a foreign host or origin, the answer to a CORS preflight, or else nothing.
  std::optional<HttpResponse> precheck(const HttpRequest& head) const;

  // The header lines that let an allowed page read the response.
  std::string cors_headers(const HttpRequest& head) const;

 private:
  // A host in lower case, with an address in its one standard spelling.
  struct Authority {
    std::string name;
    std::optional<int> port;
    bool is_address = false;
  };

  static std::optional<Authority> read_authority(std::string_view text);
  static std::optional<std::string> standard_origin(std::string_view text);

  bool is_own_host(const Authority& host) const;
  bool is_listed_host(const Authority& host) const;
  bool is_allowed_host(const HttpRequest& head) const;
  bool is_own_origin(const HttpRequest& head) const;
  const std::string* find_listed_origin(const HttpRequest& head) const;

  int port_;
  bool is_loopback_;
  std::vector<std::string> own_names_;
  std::vector<Authority> hosts_;
  std::vector<std::string> origins_;
};

// Whether a page may have sent this without showing its origin. It can do that with a GET, as for an image.
bool may_hide_origin(const HttpRequest& head);

}  // namespace shoal::serve
