#include "shoal/frontends/cli/engine_flags.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/world.h"
#include "shoal/core/log.h"
#include "shoal/core/resources.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/launch/signals.h"

namespace shoal::cli {

void add_engine_flags(CLI::App& group, EngineFlags& command) {
  constexpr int kMostThreads = 4096;
  add_dtype_flag(group, command.model.dtype);
  add_quantize_flag(group, command.model.quantization);
  add_path(group, "--generation-config", command.generation_config,
           "Its keys override the model's generation_config.json");
  group.add_option("--tensor-parallel", command.ranks, "Split the model over this many ranks")
      ->check(at_least(1));
  group.add_flag("--print-plan", command.print_plan, "Show how that cuts each layer");
  group.add_option("--threads", command.threads, "For each rank; by default its share of the cores")
      ->check(between(1, kMostThreads));
  group.add_option("--kv-cache-tokens", command.limits.cache_tokens, "By default, what the memory allows")
      ->check(at_least(1));
  group.add_option("--max-batch-tokens", command.limits.batch_tokens, "The tokens of one pass")
      ->check(at_least(1));
  // This uses a callback, because CLI11 would treat an empty value as absent.
  const auto set_method = [&command](const std::string& method) { command.speculation.method = method; };
  group
      .add_option_function<std::string>(
          "--speculate", set_method,
          "Draft tokens from the prompt, as the CPU does by default, or with a model")
      ->type_name("ngram|MODEL|off");
  group
      .add_option("--draft-tokens", command.speculation.draft_tokens, "A fixed length; by default it adapts")
      ->check(between(1, inference::kMostDraftTokens));
}

void lead_or_follow(const EngineFlags& command, const std::vector<std::string>& arguments,
                    const std::function<void(inference::ModelRunner&, const inference::Resources&)>& lead) {
  const RankInfo rank = start_or_join_ranks("--tensor-parallel", command.ranks, arguments);
  const int threads = command.threads.value_or(threads_for_rank(rank));
  accelerator::configure_process(threads);
  const std::shared_ptr<comm::Communicator> world = comm::join_world();
  inference::ModelRunner runner(command.model, world);
  const inference::Resources resources = inference::find_resources(threads, rank.local_size, *world);
  if (command.print_plan) log_line(runner.describe_plan());
  if (rank.rank == 0) return lead(runner, resources);
  launch::catch_stop_signals();  // Rank 0 decides when to stop.
  runner.run_worker();
}

}  // namespace shoal::cli
