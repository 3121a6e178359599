#include "shoal/io/hub/retries.h"

#include <curl/curl.h>

#include <algorithm>
#include <charconv>
#include <ctime>
#include <thread>

#include "shoal/core/log.h"

namespace shoal::hub {
namespace {

using std::chrono::seconds;

constexpr int kMostFaults = 5;
constexpr std::chrono::milliseconds kFirstPause(250);
constexpr int kMostRateLimits = 8;
constexpr seconds kLongestUnaskedPause(8);
constexpr seconds kLongestTotalPause(660);  // Just over two of the hub's five-minute quota windows.

std::optional<seconds> leading_seconds(std::string_view text) {
  uint32_t count = 0;
  const std::errc error = std::from_chars(text.data(), text.data() + text.size(), count).ec;
  if (error == std::errc::invalid_argument) return std::nullopt;
  return seconds(error == std::errc() ? count : UINT32_MAX);
}

// Retry-After holds a number of seconds, or a date on the server's clock.
std::optional<seconds> retry_after(const HttpResponse& reply) {
  const std::string text = reply.header("retry-after").value_or("");
  if (const std::optional<seconds> count = leading_seconds(text)) return count;
  const time_t then = curl_getdate(text.c_str(), nullptr);
  const time_t now = curl_getdate(reply.header("date").value_or("").c_str(), nullptr);
  if (then < 0) return std::nullopt;
  return seconds(std::max<time_t>(0, then - (now < 0 ? std::time(nullptr) : now)));
}

// RateLimit lists quotas, as in `"api";r=0;t=55`, each with the requests that remain and the seconds until it
// is renewed.
std::optional<seconds> asked_pause(const HttpResponse& reply) {
  std::optional<seconds> pause = retry_after(reply);
  std::istringstream quotas(reply.header("ratelimit").value_or(""));
  for (std::string quota; std::getline(quotas, quota, ',');) {
    std::erase(quota, ' ');
    const size_t time = quota.find(";t=");
    if (time != std::string::npos && quota.find(";r=0") != std::string::npos) {
      pause = std::max(pause, leading_seconds(std::string_view(quota).substr(time + 3)));
    }
  }
  return pause;
}

}  // namespace

RateLimited::RateLimited(const HttpResponse& reply) : RateLimited(reply.status, asked_pause(reply)) {}

RateLimited::RateLimited(long status, std::optional<seconds> pause)
    : Unreachable(concat(status == 429 ? "the hub's rate limit is reached" : "the hub is busy", " (HTTP ",
                         status, ")",
                         pause ? concat(", and it asks for a pause of ", pause->count(), " s") : "")),
      pause_(pause) {}

void with_retries(const std::function<void()>& action, const std::function<bool()>& advanced) {
  int faults = 0, rate_limits = 0;
  seconds paused(0);
  const auto restart_counts_if_advanced = [&] {
    if (!advanced || !advanced()) return;
    faults = rate_limits = 0;
    paused = seconds(0);
  };
  for (;;) {
    try {
      return action();
    } catch (const RateLimited& limit) {
      restart_counts_if_advanced();
      const seconds unasked = std::min(seconds(1 << rate_limits), kLongestUnaskedPause);
      const seconds pause = std::max(seconds(1), limit.pause().value_or(unasked));
      paused += pause;
      if (++rate_limits == kMostRateLimits || paused > kLongestTotalPause) throw;
      log_info(limit.what(), "; waiting ", pause.count(), " s");
      std::this_thread::sleep_for(pause);
    } catch (const Unreachable&) {
      restart_counts_if_advanced();
      if (++faults == kMostFaults) throw;
      std::this_thread::sleep_for(kFirstPause * (1 << (faults - 1)));
    }
  }
}

}  // namespace shoal::hub
