#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/frontends/serve/http.h"

namespace shoal::serve {

// The origins and hosts that are allowed besides the server's own. "*" allows any.
struct AccessOptions {
  std::vector<std::string> origins;  // As in "https://chat.example.com".
  std::vector<std::string> hosts;    // As in "gpu7", "gpu7:8000" or "*.example.com".
};

// Protects the server from web pages, which can make a browser send requests even to loopback. The Origin
// header exposes such a page, and the Host header exposes one that uses DNS rebinding.
class Access {
 public:
  // `host` is as the user gave it, and `port` is the bound port. A malformed option throws an InputError.
  Access(const AccessOptions& options, const std::string& host, int port, bool is_loopback);

  // Returns a 403 for a foreign host or origin, the answer to a CORS preflight, or nothing to proceed.
  std::optional<HttpResponse> precheck(const HttpRequest& head) const;

  // Returns the header lines that let an allowed page read the response.
  std::string cors_headers(const HttpRequest& head) const;

 private:
  // A host and port, with the name in lower case and an address in its canonical form.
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

// Returns whether a page may have sent this without an Origin header, as it can with a GET for an image.
bool may_hide_origin(const HttpRequest& head);

}  // namespace shoal::serve
