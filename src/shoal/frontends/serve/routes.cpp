#include "shoal/frontends/serve/routes.h"

#include <typeinfo>

#include "shoal/core/log.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/serve/chat_page.h"

namespace shoal::serve {
namespace {

constexpr int kReaders = 2;
// Parsing and tokenizing a body takes many times its size in memory, so few are read at once.
constexpr int kLargeBodyReaders = 2;
constexpr int64_t kMinUnreadBodies = 256;
constexpr size_t kMaxUnreadBytes = 64 << 20;
// A body below this size never waits behind large ones. It is parsed even if its client seems to have gone,
// because the client may only have shut down its sending side.
constexpr size_t kLargeBodyBytes = 64 << 10;

// Compares in a time that depends only on the length of `given`. The key must not be empty.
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

void answer_errors(ResponseWriter& writer, const std::function<void()>& work) {
  try {
    work();
  } catch (const ApiError& error) {
    writer.respond(error_response(error));
  } catch (const InputError& error) {
    writer.respond(error_response({400, error.what()}));
  } catch (const std::exception& error) {
    // Its message may quote the prompt, so only the client sees that.
    log_warning("reading a request failed with ", typeid(error).name());
    writer.respond(error_response({500, error.what()}));
  }
}

}  // namespace

Routes::Routes(RouteOptions options, const Access& access, const ServedModels& models, EngineLoop& loop,
               Metrics& metrics)
    : options_(std::move(options)),
      access_(access),
      models_(models),
      loop_(loop),
      metrics_(metrics),
      compile_queue_(models.base().max_sequences),
      readers_(kReaders),
      large_body_readers_(kLargeBodyReaders) {
  const auto scrape = [this] {
    return HttpResponse{.content_type = "text/plain; version=0.0.4", .body = metrics_.text(loop_.queued())};
  };
  routes_["/v1/completions"] = {.read = read_completion};
  routes_["/v1/chat/completions"] = {.read = read_chat};
  routes_["/v1/responses"] = {.read = read_response};
  routes_["/mii/" + options_.deployment_name] = {.read = read_mii};
  routes_["/v1/models"] = {.answer = [this] { return list_models(); }};
  for (const ServedModel& model : models.all()) {
    routes_["/v1/models/" + model.name] = {.answer = [&] { return json_response(models_.describe(model)); }};
  }
  for (const auto& [path, file] : chat_page_files(!options_.api_keys.empty())) {
    routes_[path] = {.answer = [response = file] { return response; }, .needs_key = false};
  }
  routes_["/terminate"] = {.answer = [this] { return terminate(); }, .has_effect = true};
  routes_["/health"] = {.answer = [this] { return health(json_response({{"status", "ok"}})); },
                        .needs_key = false};
  routes_["/healthz"] = {.answer = [this] { return health(text_response("ok")); }, .needs_key = false};
  routes_["/metrics"] = {.answer = scrape, .needs_key = false};
}

std::optional<size_t> Routes::find_client(const HttpRequest& head) const {
  constexpr std::string_view kScheme = "bearer ";
  if (options_.api_keys.empty()) return 0;
  const std::string authorization = head.authorization.value_or("");
  if (to_lower(authorization.substr(0, kScheme.size())) != kScheme) return std::nullopt;
  std::optional<size_t> client;
  for (size_t index = 0; index < options_.api_keys.size(); ++index) {
    if (is_same_key(std::string_view(authorization).substr(kScheme.size()), options_.api_keys[index])) {
      client = index;
    }
  }
  return client;
}

std::optional<HttpResponse> Routes::precheck(const HttpRequest& head) {
  if (std::optional<HttpResponse> response = access_.precheck(head)) return response;
  const auto found = routes_.find(head.path);
  if ((found == routes_.end() || found->second.needs_key) && !find_client(head)) {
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
  if (found->second.has_effect && options_.api_keys.empty() && may_hide_origin(head)) {
    return error_response(
        {403, "a web page may have sent this request; send it with curl, or from a script"});
  }
  const bool takes_body = found->second.read != nullptr;
  if (head.method == (takes_body ? "POST" : "GET")) return std::nullopt;
  return error_response({405, concat("this route takes ", takes_body ? "POST" : "GET")},
                        takes_body ? "Allow: POST" : "Allow: GET, HEAD");
}

void Routes::handle(HttpRequest request, std::shared_ptr<ResponseWriter> writer) {
  const Route& route = routes_.at(request.path);
  if (route.read == nullptr) return writer->respond(route.answer());
  if (const std::optional<ApiError> refusal = loop_.queue_full_error(1)) {
    return writer->respond(error_response(*refusal));
  }
  const bool is_large = request.body.size() >= kLargeBodyBytes;
  ThreadPool& readers = is_large ? large_body_readers_ : readers_;
  if (readers.unfinished() >= std::max(models_.base().max_sequences, kMinUnreadBodies) ||
      (is_large && unread_bytes_ > kMaxUnreadBytes)) {
    return writer->respond(error_response({429, "too many requests are waiting to be read; try again soon"}));
  }
  unread_bytes_ += request.body.size();
  readers.post([this, is_large, read = route.read, request = std::move(request), writer = std::move(writer),
                arrival = Clock::now()] {
    if (!is_large || !writer->is_abandoned()) submit(read, request, writer, arrival);
    unread_bytes_ -= request.body.size();
  });
}

void Routes::submit(Reader read, const HttpRequest& request, const std::shared_ptr<ResponseWriter>& writer,
                    Clock::time_point arrival) {
  answer_errors(*writer, [&] {
    const Body body(request.body);
    const ServedModel& model = models_.choose(body);
    ParsedRequest parsed = read(body, model);
    // Each API key gets its own cache salt, or the speed of a prefix cache hit would reveal another's
    // prompts.
    const std::string client = concat(*find_client(request), ':');
    for (inference::Request& sequence : parsed.sequences) {
      sequence.cache_salt.insert(0, client);
      sequence.adapter = model.adapter;
    }
    if (!parsed.constraint) return start(std::move(parsed), writer, arrival);
    const auto waiting = std::make_shared<ParsedRequest>(std::move(parsed));
    const auto compile = [this, waiting, writer, arrival](const std::function<void()>& poll) {
      answer_errors(*writer, [&] {
        const grammar::GrammarPtr compiled = waiting->constraint(poll, waiting->sequences.front().cache_salt);
        waiting->constraint = nullptr;
        for (inference::Request& sequence : waiting->sequences) sequence.grammar = compiled;
        start(std::move(*waiting), writer, arrival);
      });
    };
    compile_queue_.post(compile, writer, std::ssize(waiting->sequences), std::ssize(request.body));
  });
}

void Routes::start(ParsedRequest parsed, const std::shared_ptr<ResponseWriter>& writer,
                   Clock::time_point arrival) {
  loop_.check(parsed);
  loop_.submit(std::make_shared<Job>(std::move(parsed), writer, arrival));
}

HttpResponse Routes::health(HttpResponse if_ready) const {
  return is_ready_ ? std::move(if_ready) : error_response({503, "the model is loading"});
}

// This is off by default, because permission to use the model should not include stopping it for everyone.
HttpResponse Routes::terminate() {
  if (!options_.allows_terminate) {
    return error_response({403, "the server was started without --allow-terminate"});
  }
  is_terminated_ = true;
  return text_response("terminating");
}

HttpResponse Routes::list_models() const {
  Json cards = Json::array();
  for (const ServedModel& model : models_.all()) cards.push_back(models_.describe(model));
  return json_response({{"object", "list"}, {"data", std::move(cards)}});
}

}  // namespace shoal::serve
