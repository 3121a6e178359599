#include <algorithm>
#include <iostream>

#include "shoal/core/strings.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/engine_flags.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/launch/signals.h"
#include "shoal/frontends/serve/server.h"
#include "shoal/nn/fields.h"

namespace shoal::cli {
namespace {

struct ServeCommand {
  EngineFlags engine;
  serve::ServerOptions server;
  std::optional<std::string> api_keys;
};

std::vector<std::string> split_at_commas(std::string_view list) {
  std::vector<std::string> items(1);
  for (const char letter : list) {
    if (letter == ',') {
      items.emplace_back();
    } else if (letter != ' ' || !items.back().empty()) {
      items.back() += letter;
    }
  }
  return items;
}

// Reads one value of --lora-modules in either of vLLM's forms, and returns the name and the folder.
std::pair<std::string, std::string> read_lora_module(const std::string& text) {
  if (text.starts_with('{')) {
    const nn::Fields fields(parse_json(text, "--lora-modules"), "--lora-modules");
    for (const auto& [key, value] : fields.json().items()) {
      // vLLM shows the last of these in its list of models. Here the base is always --model.
      if (key != "name" && key != "path" && key != "base_model_name")
        fields.refuse(key, "there is no such key");
    }
    return {fields.get<std::string>("name"), fields.get<std::string>("path")};
  }
  const size_t equals = text.find('=');
  require(equals != std::string::npos, "--lora-modules has \"", text, "\"; write NAME=DIR");
  return {text.substr(0, equals), text.substr(equals + 1)};
}

void add_lora_modules_flag(CLI::App& flags, ServeCommand& command) {
  const auto add = [&command](const std::vector<std::string>& modules) {
    std::vector<std::string>& names = command.server.models.adapter_names;
    for (const std::string& text : modules) {
      const auto [name, folder] = read_lora_module(text);
      require(!name.empty() && !folder.empty(), "--lora-modules has \"", text, "\"; write NAME=DIR");
      require(std::ranges::count(names, name) == 0, "--lora-modules has the name \"", name,
              "\" twice; rename one");
      names.push_back(name);
      command.engine.model.adapters.push_back(folder);
    }
  };
  flags
      .add_option_function<std::vector<std::string>>("--lora-modules", add,
                                                     "Adapters over the model, which requests choose by name")
      ->type_name("NAME=DIR");
}

void add_address_flags(CLI::App& group, ServeCommand& command) {
  serve::ServerOptions& server = command.server;
  group.add_option("--host", server.http.host, "0.0.0.0 lets other machines in")->capture_default_str();
  group.add_option("--port", server.http.port, "0 takes any that is free")
      ->check(between(0, UINT16_MAX))
      ->capture_default_str();
  // This uses a callback, because CLI11 would treat an empty list as absent, which would let everyone in.
  const auto set_keys = [&command](const std::string& keys) { command.api_keys = keys; };
  group.add_option_function<std::string>("--api-keys", set_keys, "Or SHOAL_API_KEYS, which ps does not show")
      ->type_name("KEY,...");
  // The list is split here, because CLI11 would take the brackets of an IPv6 address for list syntax.
  const auto add_list = [&](const std::string& name, std::vector<std::string>& items,
                            const std::string& help) {
    const auto append = [&items](const std::string& list) {
      std::ranges::move(split_at_commas(list), std::back_inserter(items));
    };
    group.add_option_function<std::string>(name, append, help)->trigger_on_parse()->type_name("A,B");
  };
  add_list("--allowed-origins", server.access.origins,
           "Web pages that may use it, such as http://localhost:3000");
  add_list("--allowed-hosts", server.access.hosts,
           "Names that clients may call it by, beyond this machine's");
  group.add_option("--served-model-name", server.models.name, "What clients call it; by default MODEL");
  group.add_option("--deployment-name", server.routes.deployment_name, "MII's route is /mii/NAME");
  group.add_flag("--allow-terminate", server.routes.allows_terminate, "Let GET /terminate stop the server");
}

void add_limit_flags(CLI::App& group, serve::ServerOptions& server) {
  group.add_option("--max-length", server.models.max_length, "The tokens of a prompt and its reply together")
      ->check(at_least(2));
  const auto add = [&](const std::string& name, auto& limit, const std::string& help) {
    group.add_option(name, limit, help)->check(at_least(1))->capture_default_str();
  };
  add("--max-queue", server.max_queue, "Sequences, running or waiting; more get a 429");
  add("--max-body-bytes", server.http.max_body_bytes, "A larger request gets a 413");
  add("--client-timeout", server.http.client_timeout, "Seconds before a silent client is dropped");
}

// These errors never quote a key.
std::vector<std::string> split_keys(const std::string& list, std::string_view source) {
  require(std::ranges::all_of(list, [](char letter) { return letter > ' ' && letter <= '~'; }), source,
          " may hold only ASCII, without spaces");
  std::vector<std::string> keys = split_at_commas(list);
  require(std::ranges::count(keys, "") == 0, source, " has an empty key; remove it");
  return keys;
}

serve::ServerOptions resolve_options(const ServeCommand& command) {
  serve::ServerOptions options = command.server;
  require(!options.http.host.empty(), "--host is empty; give an address");
  if (const auto keys = command.api_keys ? command.api_keys : environment("SHOAL_API_KEYS")) {
    options.routes.api_keys = split_keys(*keys, command.api_keys ? "--api-keys" : "SHOAL_API_KEYS");
  }
  options.models.generation_config = command.engine.generation_config;
  if (options.models.name.empty()) options.models.name = command.engine.model.name;
  require(std::ranges::count(options.models.adapter_names, options.models.name) == 0,
          "--lora-modules has the name \"", options.models.name,
          "\", which is the model's; rename the adapter, or give --served-model-name");
  if (options.routes.deployment_name.empty()) {
    const fs::path named = (fs::path(options.models.name) / "").parent_path();  // Without a last slash.
    options.routes.deployment_name = named.filename().string() + "-mii-deployment";
  }
  return options;
}

void run(const ServeCommand& command, const std::vector<std::string>& arguments) {
  require(
      SHOAL_HAS_BOOST,
      "this build has no server, since Boost was missing; install its headers (libboost-dev on Debian and "
      "Ubuntu), delete build/CMakeCache.txt and build again");
  const serve::ServerOptions options = resolve_options(command);
  const auto announce = [](const std::string& url) {
    launch::catch_stop_signals();
    std::cout << "listening on " << url << '\n' << std::flush;
  };
  lead_or_follow(command.engine, arguments,
                 [&](inference::ModelRunner& runner, const inference::Resources& rank) {
                   const inference::EngineConfig config = command.engine.configure(runner.info(), rank);
                   if constexpr (SHOAL_HAS_BOOST)
                     serve::run_server(options, runner, config, announce, launch::stop_requested);
                 });
}

}  // namespace

void add_serve(CLI::App& app, const std::vector<std::string>& arguments) {
  const auto command = std::make_shared<ServeCommand>();
  CLI::App& flags = *app.add_subcommand("serve", "Answer OpenAI's and MII's HTTP protocols");
  add_model_flag(flags, command->engine.model.name);
  add_base_flag(flags, command->engine.model.base);
  add_lora_modules_flag(flags, *command);
  add_chat_template_flag(flags, command->server.models.chat_template);
  flags.option_defaults()->group("Access");
  add_address_flags(flags, *command);
  flags.option_defaults()->group("Limits");
  add_limit_flags(flags, command->server);
  flags.option_defaults()->group("Engine");
  add_engine_flags(flags, command->engine);
  flags.callback([command, arguments] { run(*command, arguments); });
}

}  // namespace shoal::cli
