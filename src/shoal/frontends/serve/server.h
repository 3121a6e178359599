#pragma once

#include <functional>
#include <optional>
#include <string>

#include "shoal/frontends/serve/http.h"
#include "shoal/frontends/serve/routes.h"
#include "shoal/inference/engine_config.h"

namespace shoal::serve {

struct ServerOptions {
  HttpOptions http;
  AccessOptions access;
  RouteOptions routes;
  ModelChoices models;
  int64_t max_queue = 1024;
};

// Loads the model, calls `on_ready` with the URL, serves until `must_stop`, and then finishes the accepted
// requests. The calling thread runs the engine. If the engine fails, every request fails and this call
// throws.
void run_server(const ServerOptions& options, inference::ModelRunner& runner,
                const inference::EngineConfig& config,
                const std::function<void(const std::string&)>& on_ready,
                const std::function<bool()>& must_stop);

}  // namespace shoal::serve
