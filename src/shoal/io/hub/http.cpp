#include "shoal/io/hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <ctime>
#include <exception>
#include <thread>
#include <utility>

#include "shoal/core/log.h"
#include "shoal/core/strings.h"

namespace shoal::hub {
namespace {

constexpr long kMaxConnectSeconds = 10;

// The state of libcurl's callbacks. An exception must not unwind through C, so it is stored and rethrown.
struct Transfer {
  CURL* curl;
  const HttpRequest& request;
  HttpResponse reply;
  std::exception_ptr failure;
};

size_t take_header(char* data, size_t /*one*/, size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  const std::string_view line(data, size);
  if (line.starts_with("HTTP/")) transfer.reply = {};  // A proxy's own reply may have come first.
  curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &transfer.reply.status);
  if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    transfer.reply.headers[to_lower(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
  }
  return size;
}

size_t take_body(char* data, size_t /*one*/, size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  try {
    if (transfer.reply.succeeded()) transfer.request.receive(transfer.reply, {data, size});
    return size;
  } catch (...) {
    transfer.failure = std::current_exception();
    return 0;
  }
}

// "https://host:port" of "https://host:port/path".
std::string origin_of(const std::string& url) { return url.substr(0, url.find('/', url.find("://") + 3)); }

auto request_headers(const HttpRequest& request, const Settings& settings) {
  // Sizes and ranges must count the file's own bytes.
  curl_slist* list = curl_slist_append(nullptr, "Accept-Encoding: identity");
  if (request.first_byte > 0) {
    list = curl_slist_append(list, concat("Range: bytes=", request.first_byte, "-").c_str());
  }
  if (settings.token && !request.is_anonymous && origin_of(request.url) == origin_of(settings.endpoint)) {
    list = curl_slist_append(list, concat("Authorization: Bearer ", *settings.token).c_str());
  }
  return std::unique_ptr<curl_slist, void (*)(curl_slist*)>(list, curl_slist_free_all);
}

std::string_view remedy_for(CURLcode code) {
  const bool certificate = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  return certificate ? " (SSL_CERT_FILE names the certificates to trust)" : "";
}

CURL* start_curl() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* curl = started == CURLE_OK ? curl_easy_init() : nullptr;
  ensure(curl != nullptr, "cannot start libcurl");
  return curl;
}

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

std::optional<std::string> HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::nullopt : std::optional(found->second);
}

Http::Http(Settings settings) : settings_(std::move(settings)), curl_(start_curl(), curl_easy_cleanup) {}

void Http::configure_connection(const std::string& url) {
  CURL* curl = curl_.get();
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "shoal");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, std::min(settings_.stall_seconds, kMaxConnectSeconds));
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, settings_.stall_seconds);
  if (settings_.ca_folder) curl_easy_setopt(curl, CURLOPT_CAPATH, settings_.ca_folder->c_str());
  if (const auto& bundle = settings_.ca_bundle) {
    curl_easy_setopt(curl, fs::is_directory(*bundle) ? CURLOPT_CAPATH : CURLOPT_CAINFO, bundle->c_str());
  }
  // libcurl reads every proxy variable itself except this spelling.
  if (const auto proxy = environment("HTTP_PROXY");
      proxy && url.starts_with("http:") && !environment("http_proxy")) {
    curl_easy_setopt(curl, CURLOPT_PROXY, proxy->c_str());
  }
}

HttpResponse Http::send(const HttpRequest& request) {
  CURL* curl = curl_.get();
  Transfer transfer{.curl = curl, .request = request};
  const auto headers = request_headers(request, settings_);
  std::array<char, CURL_ERROR_SIZE> reason{};
  configure_connection(request.url);
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.receive ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, reason.data());

  const CURLcode code = curl_easy_perform(curl);
  char* redirect = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) transfer.reply.redirect = redirect;
  curl_easy_reset(curl);  // Drops the pointers to local variables, but keeps the connections.

  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (code != CURLE_OK) {
    throw Unreachable(concat(reason[0] != '\0' ? reason.data() : curl_easy_strerror(code), remedy_for(code)));
  }
  return transfer.reply;
}

std::string url_escape(std::string_view text, std::string_view keep) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  const std::string marks = concat("-._~", keep);
  std::string escaped;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if ((byte < 128 && std::isalnum(byte) != 0) || marks.find(letter) != std::string::npos) {
      escaped += letter;
    } else {
      escaped += {'%', kDigits[byte / 16], kDigits[byte % 16]};
    }
  }
  return escaped;
}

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
