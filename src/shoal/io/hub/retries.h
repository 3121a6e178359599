#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "shoal/io/hub/http.h"

namespace shoal::hub {

// The server works, but asks to be left alone for a while.
class RateLimited : public Unreachable {
 public:
  explicit RateLimited(const HttpResponse& reply);

  // What Retry-After or RateLimit asks for.
  std::optional<std::chrono::seconds> pause() const { return pause_; }

 private:
  RateLimited(long status, std::optional<std::chrono::seconds> pause);

  std::optional<std::chrono::seconds> pause_;
};

// Runs `action` again while it throws Unreachable, up to a limit of failures in a row. A failure that
// `advanced` the work starts a new count.
void with_retries(const std::function<void()>& action, const std::function<bool()>& advanced = nullptr);

}  // namespace shoal::hub
