#include "shoal/io/hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <exception>
#include <utility>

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
    std::string value(line.substr(colon + 1));
    value.erase(value.find_last_not_of(" \t\r\n") + 1);
    value.erase(0, value.find_first_not_of(" \t"));
    transfer.reply.headers[to_lower(line.substr(0, colon))] = value;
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

}  // namespace shoal::hub
