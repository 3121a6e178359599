#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "shoal/core/error.h"
#include "shoal/io/hub/settings.h"

namespace shoal::hub {

// A network or server failure, which is worth retrying.
class Unreachable : public Error {
 public:
  using Error::Error;
};

struct HttpResponse {
  long status = 0;
  std::map<std::string, std::string> headers;  // By lower-case name.
  std::string redirect;                        // An absolute address, or empty.

  bool succeeded() const { return status / 100 == 2; }
  std::optional<std::string> header(const std::string& name) const;
};

struct HttpRequest {
  std::string url;
  int64_t first_byte = 0;
  bool is_anonymous = false;
  // Called with each chunk of a successful response's body, and may throw. If null, the request is a HEAD.
  std::function<void(const HttpResponse&, std::string_view)> receive;
};

// A libcurl client that sends one request at a time and reuses connections. It does not follow redirects, and
// sends the access token only to the hub endpoint's own scheme, host and port.
class Http {
 public:
  explicit Http(Settings settings);

  HttpResponse send(const HttpRequest& request);

 private:
  void configure_connection(const std::string& url);

  Settings settings_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// Percent-encodes all but letters, digits, "-._~" and the characters of `keep`.
std::string url_escape(std::string_view text, std::string_view keep = "");

// The server asks the client to wait before it sends more requests.
class RateLimited : public Unreachable {
 public:
  explicit RateLimited(const HttpResponse& reply);

  // The wait that the Retry-After or RateLimit header asks for.
  std::optional<std::chrono::seconds> pause() const { return pause_; }

 private:
  RateLimited(long status, std::optional<std::chrono::seconds> pause);

  std::optional<std::chrono::seconds> pause_;
};

// Retries `action` with backoff while it throws Unreachable, up to a limit of consecutive failures. The count
// restarts whenever `advanced` reports that the failed try made progress.
void with_retries(const std::function<void()>& action, const std::function<bool()>& advanced = nullptr);

}  // namespace shoal::hub
