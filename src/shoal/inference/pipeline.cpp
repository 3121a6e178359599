#include "shoal/inference/pipeline.h"

#include <c10/util/ScopeExit.h>

#include "shoal/backend/comm/numbers.h"
#include "shoal/core/parallel.h"
#include "shoal/core/rank_environment.h"
#include "shoal/inference/reply_format.h"
#include "shoal/io/data/prompts.h"
#include "shoal/models/format_names.h"

namespace shoal::inference {
namespace {

// Returns rank 0's outcome on every rank.
Json share(comm::Communicator& world, const Json& outcome) {
  std::vector<uint8_t> bytes = Json::to_cbor(outcome);
  comm::broadcast_numbers(world, bytes, 0, "the pipeline's responses");
  return Json::from_cbor(bytes);
}

ModelRunnerOptions resolve_model(const Pipeline::Options& options) {
  const auto& [cache_tokens, batch_tokens] = options.limits;
  require(cache_tokens.value_or(1) >= 1 && batch_tokens.value_or(1) >= 1,
          "kv_cache_tokens and max_batch_tokens must be at least 1");
  ModelRunnerOptions model{.name = options.model};
  if (options.dtype) model.dtype = models::parse_dtype(*options.dtype, "dtype");
  if (options.quantize) model.quantization.emplace(models::parse_quantization(*options.quantize, "quantize"));
  return model;
}

}  // namespace

Pipeline::Pipeline(const Options& options, std::shared_ptr<comm::Communicator> world)
    : world_(std::move(world)),
      max_length_(options.max_length),
      runner_(resolve_model(options), world_),
      encoder_(options.tokenizer_folder.value_or(runner_.info().text_folder), std::nullopt) {
  const int neighbours = rank_from_environment().value_or(RankInfo()).local_size;
  const Resources resources = find_resources(thread_count(), neighbours, *world_);
  on_first_rank([&] {
    engine_.emplace(runner_, configure_engine(runner_.info(), options.limits, options.speculation, resources),
                    encoder_.tokenizer(), options.generation_config);
    engine_->load();
    return Json();
  });
}

Json Pipeline::generate(const std::function<Call()>& describe, const std::function<void()>& between_passes) {
  return on_first_rank([&] { return answer(describe(), between_passes); });
}

Json Pipeline::on_first_rank(const std::function<Json()>& work) {
  if (world_->rank() != 0) {
    runner_.run_worker();
    const Json outcome = share(*world_, {});
    if (outcome.contains("result")) return outcome["result"];
    if (outcome["is_bad_input"]) reject(outcome["error"].get<std::string>());
    fail("rank 0 failed: ", outcome["error"].get<std::string>());
  }
  Json result;
  try {
    result = work();
  } catch (const std::exception& error) {
    const bool is_bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
    if (runner_.stop_workers()) share(*world_, {{"error", error.what()}, {"is_bad_input", is_bad_input}});
    throw;
  }
  runner_.stop_workers();
  share(*world_, {{"result", result}});
  return result;
}

Json Pipeline::answer(Call call, const std::function<void()>& between_passes) {
  if (!call.options.max_length) call.options.max_length = max_length_;
  std::map<RequestId, Json> responses;
  const auto cancel_the_rest = c10::make_scope_exit([&] {
    for (const auto& entry : responses) engine_->cancel(entry.first);
  });
  std::map<std::vector<int32_t>, int64_t> repeats;  // Repeats of a prompt must draw different samples.
  for (const Json& prompt : call.prompts) {
    const std::vector<int32_t> ids = data::encode_prompt(prompt, encoder_, /*as_chat=*/false);
    Request asked{ids, call.options, repeats[ids]++};
    if (call.json_schema) {
      const grammar::Format content = grammar::json_schema(*call.json_schema, "json_schema");
      asked.grammar = engine_->context().grammars.compile(
          reply_format(content, prompt, /*as_chat=*/false, ids, encoder_), between_passes);
    }
    const RequestId request = engine_->add(std::move(asked));
    responses[request] = {{"generated_text", call.return_full_text ? prompt.value("prompt", "") : ""},
                          {"prompt_length", ids.size()},
                          {"generated_length", 0}};
  }
  while (!engine_->is_idle()) {
    between_passes();
    for (const Event& event : engine_->step()) {
      if (event.failure) fail(*event.failure);
      Json& response = responses.at(event.request);
      response["generated_text"].get_ref<std::string&>() += event.output.shown_text(call.skip_special_tokens);
      response["generated_length"] = response["generated_length"].get<int64_t>() + 1;
      if (event.output.finish) response["finish_reason"] = name_of(*event.output.finish);
    }
  }
  Json list = Json::array();
  for (const auto& entry : responses) list.push_back(entry.second);
  return list;
}

}  // namespace shoal::inference
