#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "shoal/ranks.h"

namespace shoal {

// Generates text from a Hugging Face model. With several ranks, the model is split by tensor parallelism.
class Generator {
 public:
  // Each option means the same as the flag of that name in `shoal generate`.
  struct Options {
    std::string model;
    std::optional<std::string> dtype;
    std::optional<std::string> quantize;
    std::optional<int64_t> kv_cache_tokens;
    std::optional<int64_t> max_batch_tokens;
    std::optional<std::string> generation_config;
    std::optional<std::string> speculate;
  };

  struct Message {
    std::string role;
    std::string content;
  };

  // Plain text, or a conversation for the model's chat template.
  using Prompt = std::variant<std::string, std::vector<Message>>;

  // Unset values come from the model's generation_config.json.
  struct Sampling {
    std::optional<int64_t> max_new_tokens;
    std::optional<double> temperature;  // 0 is greedy.
    std::optional<int64_t> top_k;
    std::optional<double> top_p;
    std::optional<int64_t> seed;
    std::optional<std::vector<std::string>> stop_strings;
    std::optional<std::string> json_schema;  // As JSON. A reply that is not cut short is an instance of it.
  };

  struct Reply {
    std::string text;
    int64_t prompt_tokens;
    int64_t generated_tokens;
    bool is_cut_short;  // The reply reached a length limit.
  };

  // Collective. Loads the model.
  Generator(const Ranks& ranks, const Options& options);
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  ~Generator();

  // Collective. Only rank 0's arguments are used, and every rank gets the same replies or error.
  std::vector<Reply> generate(const std::vector<Prompt>& prompts, const Sampling& sampling);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shoal
