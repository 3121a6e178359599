#include "shoal/inference/engine_config.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/communicator.h"
#include "shoal/core/json.h"
#include "shoal/io/text/tokenizer.h"
#include "shoal/models/folder.h"

namespace shoal::inference {
namespace {

// Only the CPU's kernels give a token the same bits whatever else is in its pass.
bool is_batch_invariant(const Resources& rank) {
  return !rank.on_gpu && accelerator::has_cpu_kernels(at::empty({0}));
}

// The models of one family may pad their vocabularies differently, add tokens at the end, and rename special
// ones. That costs a few guesses at most, so it is allowed.
void require_same_vocabulary(const ModelInfo& model, const ModelInfo& draft) {
  constexpr const char* kRemedy = "; choose a smaller model of the same family";
  if (!models::has_tokenizer(model.text_folder) || !models::has_tokenizer(draft.text_folder)) {
    return require(draft.vocabulary_size == model.vocabulary_size, "its vocabulary has ",
                   draft.vocabulary_size, " tokens, but the main model's has ", model.vocabulary_size,
                   kRemedy);
  }
  const text::Tokenizer ours(model.text_folder), theirs(draft.text_folder);
  for (int32_t id = 0; id < std::min(ours.size(), theirs.size()); ++id) {
    if (!ours.has_token(id) || !theirs.has_token(id) || ours.bytes_of(id) == theirs.bytes_of(id)) continue;
    const std::span token(&id, 1);
    require(ours.is_special(id) && theirs.is_special(id), "its vocabulary differs: token ", id, " is ",
            excerpt(theirs.decode(token)), ", but in the main model it is ", excerpt(ours.decode(token)),
            kRemedy);
  }
}

std::shared_ptr<ModelRunner> open_draft_model(const std::string& name, const ModelInfo& model,
                                              const Resources& rank) {
  ModelRunnerOptions options{.name = name, .dtype = model.dtype};
  // Rounding cannot reach a reply, and it changes few guesses.
  if (is_batch_invariant(rank)) options.quantization.emplace(Quantization::Int8);
  try {
    auto draft = std::make_shared<ModelRunner>(options, comm::single_rank());
    require_same_vocabulary(model, draft->info());
    return draft;
  } catch (const InputError& error) {
    reject("--speculate takes ngram, off or a draft model, and \"", name, "\" cannot draft: ", error.what());
  }
}

}  // namespace

EngineConfig configure_engine(const ModelInfo& model, const LimitChoices& limits,
                              const SpeculationChoices& speculation, const Resources& rank) {
  const std::string method = speculation.method.value_or(is_batch_invariant(rank) ? "ngram" : "off");
  require(!method.empty(), "--speculate is empty; give ngram, off or a draft model");
  if (method == "off") {
    require(!speculation.draft_tokens, "--draft-tokens needs --speculate ngram or a draft model");
    return {choose_limits(model, limits, rank)};
  }
  if (method == "ngram") return {choose_limits(model, limits, rank), Speculation{speculation.draft_tokens}};
  const std::shared_ptr<ModelRunner> draft = open_draft_model(method, model, rank);
  const auto [own_limits, draft_limits] = choose_limits_with_draft(model, draft->info(), limits, rank);
  return {own_limits, Speculation{speculation.draft_tokens, draft, draft_limits}};
}

}  // namespace shoal::inference
