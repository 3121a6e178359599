#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shoal/base/json.h"

namespace shoal::infer {

inline constexpr int64_t kMostTopLogprobs = 20;

// How to generate, as far as one source says: the flags, a row of prompts, or the model's files. The names
// are those of generation_config.json.
struct GenerationOptions {
  std::optional<bool> do_sample;
  std::optional<double> temperature;  // 0 means greedy.
  std::optional<int64_t> top_k;       // 0 or -1 means off.
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  std::optional<int64_t> seed;
  std::optional<int64_t> min_new_tokens;
  std::optional<int64_t> max_new_tokens;
  std::optional<int64_t> min_length;  // These two count the prompt too, and yield to the two above.
  std::optional<int64_t> max_length;
  std::optional<std::vector<int64_t>> eos_token_id;
  std::optional<bool> ignore_eos;
  std::optional<std::vector<std::string>> stop_strings;

  // transformers lacks these, so they are never taken from a model's files.
  std::optional<double> frequency_penalty;
  std::optional<double> presence_penalty;
  std::optional<std::map<std::string, double>> logit_bias;  // By token id.
  std::optional<int64_t> top_logprobs;                      // How many of the likeliest tokens to report.
  std::optional<bool> prompt_logprobs;

  // Whether any is given that only sampling uses.
  bool has_filters() const { return temperature || top_k || top_p || min_p; }
};

// `preferred`, with what it leaves open taken from `fallback`.
GenerationOptions overlay(GenerationOptions preferred, const GenerationOptions& fallback);

// Refuses a value that is out of range. `name_of` turns an option's name into the user's word for it.
void check_options(const GenerationOptions& options, const std::function<std::string(std::string)>& name_of);

bool is_option(std::string_view key);

// The options among the keys of `object`, checked. `source` names it in errors.
GenerationOptions read_options(const Json& object, const std::string& source);

// From generation_config.json, or else config.json. Warns of settings there that Shoal lacks.
GenerationOptions read_model_defaults(const fs::path& folder);

}  // namespace shoal::infer
