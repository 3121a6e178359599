#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "shoal/core/thread_pool.h"
#include "shoal/frontends/serve/access.h"
#include "shoal/frontends/serve/compile_queue.h"
#include "shoal/frontends/serve/engine_loop.h"
#include "shoal/frontends/serve/served_models.h"

namespace shoal::serve {

struct RouteOptions {
  std::vector<std::string> api_keys;  // If empty, no key is required.
  std::string deployment_name;
  bool allows_terminate = false;
};

// Routes and authorizes requests. Bodies are parsed on thread pools, as templates and tokenizers can be slow.
class Routes final : public HttpHandler {
 public:
  Routes(RouteOptions options, const Access& access, const ServedModels& models, EngineLoop& loop,
         Metrics& metrics);

  std::string headers_for(const HttpRequest& head) override { return access_.cors_headers(head); }
  std::optional<HttpResponse> precheck(const HttpRequest& head) override;
  void handle(HttpRequest request, std::shared_ptr<ResponseWriter> writer) override;
  void record_response(int status) override { metrics_.record_response(status); }

  // Until this is called, requests wait and the health checks fail.
  void set_ready() { is_ready_ = true; }

  bool is_terminated() const { return is_terminated_; }

  // The order of the checks is that in which a request passes through them.
  bool is_reading_bodies() const {
    return readers_.unfinished() + large_body_readers_.unfinished() > 0 || compile_queue_.is_busy();
  }

 private:
  using Reader = ParsedRequest (*)(const Body&, const ServedModel&);

  // A route has either `answer`, for a GET that is answered at once, or `read`, for a POST to the engine.
  struct Route {
    std::function<HttpResponse()> answer;
    Reader read = nullptr;
    bool needs_key = true;
    bool has_effect = false;  // A web page can make a browser send a GET, though not with a key.
  };

  // Returns the index of the request's API key, or 0 on a server without keys.
  std::optional<size_t> find_client(const HttpRequest& head) const;
  HttpResponse health(HttpResponse if_ready) const;
  HttpResponse terminate();
  HttpResponse list_models() const;
  void submit(Reader read, const HttpRequest& request, const std::shared_ptr<ResponseWriter>& writer,
              Clock::time_point arrival);
  void start(ParsedRequest parsed, const std::shared_ptr<ResponseWriter>& writer, Clock::time_point arrival);

  RouteOptions options_;
  const Access& access_;
  const ServedModels& models_;
  EngineLoop& loop_;
  Metrics& metrics_;
  std::map<std::string, Route> routes_;
  std::atomic<bool> is_ready_ = false;
  std::atomic<bool> is_terminated_ = false;
  std::atomic<size_t> unread_bytes_ = 0;
  CompileQueue compile_queue_;  // The readers post to it, so it outlives them.
  ThreadPool readers_;
  ThreadPool large_body_readers_;
};

}  // namespace shoal::serve
