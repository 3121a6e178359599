#include "shoal/serve/routes.h"

#include <typeinfo>

#include "shoal/base/log.h"
#include "shoal/base/strings.h"

namespace shoal::serve {
namespace {

constexpr int kReaders = 4;
constexpr int64_t kLeastUnreadBodies = 256;
constexpr size_t kMostUnreadBytes = 64 << 20;
// A smaller body is read even if its client has gone, since that may have closed only its sending half.
constexpr size_t kLargeBodyBytes = 64 << 10;

// Its time depends on the length of `given` alone. The key is not empty.
bool is_same_key(std::string_view given, std::string_view key) {
  volatile size_t difference = given.size() ^ key.size();
  for (size_t at = 0; at < given.size(); ++at) {
    difference = difference | static_cast<uint8_t>(given[at] ^ key[at % key.size()]);
  }
  return difference == 0;
}

HttpResponse text_response(std::string text) {
  return {.content_type = "text/plain", .body = std::move(text)};
}

}  // namespace

Routes::Routes(RouteOptions options, const ServedModel& model, EngineLoop& loop, Metrics& metrics)
    : options_(std::move(options)), model_(model), loop_(loop), metrics_(metrics), readers_(kReaders) {
  const auto scrape = [this] {
    return HttpResponse{.content_type = "text/plain; version=0.0.4", .body = metrics_.text(loop_.queued())};
  };
  const auto list_models = [this] {
    return json_response({{"object", "list"}, {"data", Json::array({describe_model()})}});
  };
  routes_["/v1/completions"] = {.read = read_completion};
  routes_["/v1/chat/completions"] = {.read = read_chat};
  routes_["/mii/" + options_.deployment_name] = {.read = read_mii};
  routes_["/v1/models"] = {.answer = list_models};
  routes_["/v1/models/" + model.name] = {.answer = [this] { return json_response(describe_model()); }};
  routes_["/terminate"] = {.answer = [this] { return terminate(); }};
  routes_["/health"] = {.answer = [this] { return health(json_response({{"status", "ok"}})); },
                        .needs_key = false};
  routes_["/healthz"] = {.answer = [this] { return health(text_response("ok")); }, .needs_key = false};
  routes_["/metrics"] = {.answer = scrape, .needs_key = false};
}

bool Routes::has_valid_key(std::string_view authorization) const {
  constexpr std::string_view kScheme = "bearer ";
  if (options_.api_keys.empty()) return true;
  if (to_lower(authorization.substr(0, kScheme.size())) != kScheme) return false;
  bool matches = false;
  for (const std::string& key : options_.api_keys) {
    matches |= is_same_key(authorization.substr(kScheme.size()), key);
  }
  return matches;
}

std::optional<HttpResponse> Routes::screen(const HttpRequest& head) {
  const auto found = routes_.find(head.path);
  if ((found == routes_.end() || found->second.needs_key) && !has_valid_key(head.authorization)) {
    return error_response({401, "the API key is missing or wrong; send \"Authorization: Bearer KEY\"",
                           nullptr, "invalid_api_key"},
                          "WWW-Authenticate: Bearer");
  }
  if (found == routes_.end()) {
    std::vector<std::string_view> paths;
    paths.reserve(routes_.size());
    for (const auto& [path, route] : routes_) paths.push_back(path);
    return error_response({404, concat("there is no such route; this server has ", join(paths))});
  }
  const bool takes_body = found->second.read != nullptr;
  if (head.method == (takes_body ? "POST" : "GET")) return std::nullopt;
  return error_response({405, concat("this route takes ", takes_body ? "POST" : "GET")},
                        takes_body ? "Allow: POST" : "Allow: GET, HEAD");
}

void Routes::handle(HttpRequest request, std::shared_ptr<Exchange> exchange) {
  const Route& route = routes_.at(request.path);
  if (route.read == nullptr) return exchange->respond(route.answer());
  if (const std::optional<ApiError> refusal = loop_.lack_of_room(1)) {
    return exchange->respond(error_response(*refusal));
  }
  if (readers_.unfinished() >= std::max(model_.max_sequences, kLeastUnreadBodies) ||
      unread_bytes_ > kMostUnreadBytes) {
    return exchange->respond(
        error_response({429, "too many requests are waiting to be read; try again soon"}));
  }
  unread_bytes_ += request.body.size();
  readers_.post([this, read = route.read, body = std::move(request.body), exchange = std::move(exchange),
                 arrival = Clock::now()] {
    if (body.size() < kLargeBodyBytes || !exchange->is_abandoned()) submit(read, body, exchange, arrival);
    unread_bytes_ -= body.size();
  });
}

void Routes::submit(Reader read, const std::string& body, const std::shared_ptr<Exchange>& exchange,
                    Clock::time_point arrival) {
  try {
    Order order = read(Body(body), model_);
    loop_.check(order);
    loop_.submit(std::make_shared<Job>(std::move(order), exchange, arrival));
  } catch (const ApiError& error) {
    exchange->respond(error_response(error));
  } catch (const InputError& error) {
    exchange->respond(error_response({400, error.what()}));
  } catch (const std::exception& error) {
    // Its message may quote the prompt, so only the client sees that.
    log_warning("reading a request failed with ", typeid(error).name());
    exchange->respond(error_response({500, error.what()}));
  }
}

HttpResponse Routes::health(HttpResponse if_ready) const {
  return is_ready_ ? std::move(if_ready) : error_response({503, "the model is loading"});
}

// Not by default, since any web page can make a browser send a GET to this machine.
HttpResponse Routes::terminate() {
  if (!options_.allows_terminate) {
    return error_response({403, "the server was started without --allow-terminate"});
  }
  is_terminated_ = true;
  return text_response("terminating");
}

Json Routes::describe_model() const {
  return {{"id", model_.name},
          {"object", "model"},
          {"created", model_.created},
          {"owned_by", "shoal"},
          {"max_model_len", model_.max_length}};
}

}  // namespace shoal::serve
