#include "shoal/frontends/serve/protocols.h"
#include "shoal/inference/options.h"

namespace shoal::serve {
namespace {

class MiiFormat final : public ChunkFormat {
 public:
  explicit MiiFormat(bool skips_special_tokens) : skips_special_tokens_(skips_special_tokens) {}

  void add_sequence(int64_t prompt_length, std::string opening) {
    sequences_.push_back({prompt_length, std::move(opening)});
  }

  Json chunk(int64_t index, const inference::Output& output) override {
    Sequence& sequence = sequences_[index];
    return {
        {"generated_text", std::exchange(sequence.opening, "") + output.shown_text(skips_special_tokens_)},
        {"prompt_length", sequence.prompt_length},
        {"generated_length", ++sequence.generated},
        {"finish_reason", output.finish ? Json(name_of(*output.finish)) : Json()}};
  }

  Json event(Json chunk) const override {
    if (chunk["finish_reason"].is_null()) chunk["finish_reason"] = "none";
    return Json::array({std::move(chunk)});
  }

  Json response(Json answers) const override { return answers; }

 private:
  struct Sequence {
    int64_t prompt_length;
    std::string opening;  // The prompt under return_full_text, until the first chunk.
    int64_t generated = 0;
  };

  bool skips_special_tokens_;
  std::vector<Sequence> sequences_;
};

inference::GenerationOptions with_length(inference::GenerationOptions options, int64_t prompt,
                                         const ServedModel& model) {
  if (const std::optional<int64_t> total = std::exchange(options.max_length, std::nullopt)) {
    require(*total > prompt, "\"max_length\" is ", *total, ", but the prompt already has ", prompt,
            " tokens");
    options.max_new_tokens = *total - prompt;
  }
  options.max_new_tokens = resolve_max_new_tokens(model, prompt, options.max_new_tokens, std::nullopt);
  return options;
}

}  // namespace

ParsedRequest read_mii(const Body& body, const ServedModel& model) {
  const std::vector<std::string> prompts = body.strings("prompts");
  if (prompts.empty()) body.refuse("prompts", "it must be a string or a list of strings");
  Json rest = body.json();
  rest.erase("prompts");
  const inference::MiiParameters parameters = inference::read_mii_parameters(rest, "the body");
  require(!parameters.stream || prompts.size() == 1, "a stream takes one prompt; send each by itself");
  require_few_sequences(model, std::ssize(prompts));
  require_few_stops(parameters.options);

  ParsedRequest parsed{.streams = parameters.stream};
  auto format = std::make_unique<MiiFormat>(parameters.skip_special_tokens);
  for (const std::string& text : prompts) {
    std::vector<int32_t> ids = model.encoder.encode_prompt(text);
    const int64_t length = std::ssize(ids);
    parsed.add_samples({std::move(ids), with_length(parameters.options, length, model)}, 1);
    format->add_sequence(length, parameters.return_full_text ? text : "");
  }
  parsed.format = std::move(format);
  return parsed;
}

}  // namespace shoal::serve
