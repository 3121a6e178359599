#include "shoal/frontends/serve/server.h"

#include "shoal/core/log.h"

namespace shoal::serve {
namespace {

using namespace std::chrono_literals;

// Clients get this long to read their last replies. After a failure, the launcher kills every rank in a
// second.
constexpr auto kShutdownGrace = 5s;
constexpr auto kShutdownGraceAfterFailure = 500ms;

std::optional<text::Tokenizer> find_tokenizer(const data::Encoder& encoder, const fs::path& folder) {
  if (fs::exists(folder / "tokenizer.json")) return encoder.tokenizer();
  log_warning(folder, " has no tokenizer.json, so prompts must be token ids, and replies have no text");
  return std::nullopt;
}

void warn_without_chat_template(const data::Encoder& encoder) {
  try {
    encoder.chat_template();
  } catch (const InputError& error) {
    log_warning("chat requests will be refused: ", error.what());
  }
}

int64_t resolve_max_length(std::optional<int64_t> asked, const inference::ReplyContext& engine) {
  const int64_t positions = engine.model.max_positions;
  if (!asked) return std::min(positions, engine.cache_tokens);
  require(*asked <= positions || !engine.model.has_position_limit, "--max-length is ", *asked,
          ", but the model has ", positions, " positions; lower it");
  require(*asked <= engine.cache_tokens, "--max-length is ", *asked, ", but the KV cache holds ",
          engine.cache_tokens, " tokens; lower it, or raise --kv-cache-tokens");
  return *asked;
}

}  // namespace

void run_server(const ServerOptions& options, inference::ModelRunner& runner, const inference::Limits& limits,
                const std::function<void(const std::string&)>& on_ready,
                const std::function<bool()>& must_stop) {
  HttpServer http(options.http);
  const Access access(options.access, options.http.host, http.port(), http.is_loopback());
  if (!http.is_loopback() && options.routes.api_keys.empty()) {
    log_warning("anyone who can reach ", http.url(), " can use the model; give --api-keys");
  }
  const fs::path& text_folder = runner.info().text_folder;
  const data::Encoder encoder(text_folder, options.chat_template);
  inference::Engine engine(runner, limits, find_tokenizer(encoder, text_folder), options.generation_config);
  warn_without_chat_template(encoder);
  const ServedModel model{.name = options.model_name,
                          .created = std::time(nullptr),
                          .encoder = encoder,
                          .engine = engine.context(),
                          .max_length = resolve_max_length(options.max_length, engine.context()),
                          .max_sequences = options.max_queue};
  Metrics metrics(engine.context().cache_tokens);
  EngineLoop loop(engine, metrics, options.max_queue);
  Routes routes(options.routes, access, model, loop, metrics);

  http.start(routes);
  try {
    engine.load();
    log_info("the KV cache holds ", engine.context().cache_tokens, " tokens, and one sequence may have ",
             model.max_length);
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
