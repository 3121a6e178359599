#include "shoal/generator.h"

#include "shoal/inference/pipeline.h"

namespace shoal {
namespace {

Json row_of(const Generator::Prompt& prompt) {
  if (const auto* text = std::get_if<std::string>(&prompt)) return {{"prompt", *text}};
  Json messages = Json::array();
  for (const auto& [role, content] : std::get<std::vector<Generator::Message>>(prompt)) {
    messages.push_back({{"role", role}, {"content", content}});
  }
  return {{"messages", messages}};
}

}  // namespace

struct Generator::State {
  inference::Pipeline pipeline;
};

Generator::Generator(const Ranks& ranks, const Options& options)
    : state_(new State{{{.model = options.model,
                         .dtype = options.dtype,
                         .quantize = options.quantize,
                         .generation_config = options.generation_config,
                         .limits = {options.kv_cache_tokens, options.max_batch_tokens},
                         .speculation = {options.speculate}},
                        ranks.world_}}) {}

Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

std::vector<Generator::Reply> Generator::generate(const std::vector<Prompt>& prompts,
                                                  const Sampling& sampling) {
  const auto describe = [&] {
    inference::Pipeline::Call call{.options = {.temperature = sampling.temperature,
                                               .top_k = sampling.top_k,
                                               .top_p = sampling.top_p,
                                               .seed = sampling.seed,
                                               .max_new_tokens = sampling.max_new_tokens,
                                               .stop_strings = sampling.stop_strings}};
    inference::check_options(call.options, std::identity());
    if (sampling.json_schema) call.json_schema = parse_json(*sampling.json_schema, "json_schema");
    std::ranges::transform(prompts, std::back_inserter(call.prompts), row_of);
    return call;
  };
  std::vector<Reply> replies;
  for (const Json& response : state_->pipeline.generate(describe, [] {})) {
    replies.push_back({.text = response["generated_text"],
                       .prompt_tokens = response["prompt_length"],
                       .generated_tokens = response["generated_length"],
                       .is_cut_short = response["finish_reason"] != "stop"});
  }
  return replies;
}

}  // namespace shoal
