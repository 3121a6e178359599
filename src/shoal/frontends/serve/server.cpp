#include "shoal/frontends/serve/server.h"

#include "shoal/core/log.h"

namespace shoal::serve {
namespace {

using namespace std::chrono_literals;

// Clients get this long to read their last replies. After a failure, the launcher kills every rank in a
// second.
constexpr auto kShutdownGrace = 5s;
constexpr auto kShutdownGraceAfterFailure = 500ms;

}  // namespace

void run_server(const ServerOptions& options, inference::ModelRunner& runner,
                const inference::EngineConfig& config,
                const std::function<void(const std::string&)>& on_ready,
                const std::function<bool()>& must_stop) {
  HttpServer http(options.http);
  const Access access(options.access, options.http.host, http.port(), http.is_loopback());
  if (!http.is_loopback() && options.routes.api_keys.empty()) {
    log_warning("anyone who can reach ", http.url(), " can use the model; give --api-keys");
  }
  ServedModels models(options.models, runner, config, options.max_queue);
  inference::Engine& engine = models.engine();
  Metrics metrics(engine.context().cache_tokens);
  EngineLoop loop(engine, metrics, options.max_queue);
  Routes routes(options.routes, access, models, loop, metrics);

  http.start(routes);
  try {
    engine.load();
    log_info("the KV cache holds ", engine.context().cache_tokens, " tokens, and one sequence may have ",
             models.base().max_length);
    routes.set_ready();
    on_ready(http.url());
    while (!must_stop() && !routes.is_terminated()) loop.step();
    http.drain();
    // The order of the checks matters, because a body is queued before it stops counting as being read.
    while (routes.is_reading_bodies() || loop.queued() > 0) loop.step();
  } catch (...) {
    loop.fail_all({503, "the engine has failed, and the server is stopping; its log says why"});
    http.stop(kShutdownGraceAfterFailure);
    throw;
  }
  http.stop(kShutdownGrace);
}

}  // namespace shoal::serve
