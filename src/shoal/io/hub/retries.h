#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "shoal/io/hub/http.h"

namespace shoal::hub {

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
