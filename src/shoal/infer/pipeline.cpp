#include "shoal/infer/pipeline.h"

#include <c10/util/ScopeExit.h>

#include "shoal/base/error.h"
#include "shoal/comm/communicator.h"
#include "shoal/infer/mii.h"

namespace shoal::infer {
namespace {

// Returns rank 0's on every rank.
Json share(comm::Communicator& world, const Json& outcome) {
  constexpr const char* kWhat = "the pipeline's responses";
  std::vector<uint8_t> bytes = Json::to_cbor(outcome);
  int64_t size = std::ssize(bytes);
  world.broadcast(at::from_blob(&size, {1}, at::kLong), 0, kWhat);
  bytes.resize(size);
  world.broadcast(at::from_blob(bytes.data(), {size}, at::kByte), 0, kWhat);
  return Json::from_cbor(bytes);
}

}  // namespace

Pipeline::Pipeline(const Options& options, std::shared_ptr<comm::Communicator> world)
    : world_(std::move(world)), max_length_(options.max_length), predictor_(options.model, world_) {
  const Resources resources = find_resources(options.threads, options.neighbours, *world_);
  on_first_rank([&] {
    const model::PredictorFacts& facts = predictor_.facts();
    engine_.emplace(predictor_, choose_limits(facts, options.limits, resources),
                    text::Tokenizer(options.tokenizer_folder.value_or(facts.text_folder)));
    engine_->load();
    return Json();
  });
}

Json Pipeline::generate(const std::vector<std::string>& prompts, const Json& parameters,
                        const std::function<void()>& between_passes) {
  return on_first_rank([&] { return answer(prompts, parameters, between_passes); });
}

Json Pipeline::on_first_rank(const std::function<Json()>& work) {
  if (world_->rank() != 0) {
    predictor_.follow();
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
    if (predictor_.dismiss()) share(*world_, {{"error", error.what()}, {"is_bad_input", is_bad_input}});
    throw;
  }
  predictor_.dismiss();
  share(*world_, {{"result", result}});
  return result;
}

Json Pipeline::answer(const std::vector<std::string>& prompts, const Json& parameters,
                      const std::function<void()>& between_passes) {
  MiiParameters asked = read_mii_parameters(parameters, "the call");
  if (!asked.options.max_length) asked.options.max_length = max_length_;
  require(!asked.stream, "a pipeline does not stream; use mii.serve, and give its client a streaming_fn");
  std::map<RequestId, Json> responses;
  const auto cancel_the_rest = c10::make_scope_exit([&] {
    for (const auto& entry : responses) engine_->cancel(entry.first);
  });
  std::map<std::string_view, int64_t> repeats;  // Under one seed, each repeat asks for another sample.
  for (const std::string& prompt : prompts) {
    const std::vector<int32_t> ids = engine_->context().tokenizer->encode(prompt, true);
    const RequestId request = engine_->add({ids, asked.options, repeats[prompt]++});
    responses[request] = {{"generated_text", asked.return_full_text ? prompt : ""},
                          {"prompt_length", ids.size()},
                          {"generated_length", 0}};
  }
  while (!engine_->is_idle()) {
    between_passes();
    for (const Event& event : engine_->step()) {
      if (event.failure) fail(*event.failure);
      Json& response = responses.at(event.request);
      response["generated_text"].get_ref<std::string&>() += event.output.text;
      response["generated_length"] = response["generated_length"].get<int64_t>() + 1;
      if (event.output.finish) response["finish_reason"] = name_of(*event.output.finish);
    }
  }
  Json list = Json::array();
  for (const auto& entry : responses) list.push_back(entry.second);
  return list;
}

}  // namespace shoal::infer
