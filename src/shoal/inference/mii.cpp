#include "shoal/inference/mii.h"

#include <algorithm>
#include <array>

#include "shoal/core/strings.h"
#include "shoal/io/data/fields.h"
#include "shoal/nn/fields.h"

namespace shoal::inference {
namespace {

constexpr std::array<std::string_view, 13> kParameters = {
    "max_length",         "max_new_tokens", "min_new_tokens", "do_sample",        "top_p",  "top_k",
    "temperature",        "stop",           "ignore_eos",     "return_full_text", "stream", "seed",
    "skip_special_tokens"};

}  // namespace

MiiParameters read_mii_parameters(const Json& object, const std::string& source) {
  const nn::Fields fields(object, source);
  Json renamed = Json::object();
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::count(kParameters, key) == 0) {
      reject(source, " has the unknown parameter ", data::excerpt(key), "; use any of ", join(kParameters));
    }
    renamed[key == "stop" ? "stop_strings" : key] = value;
  }
  GenerationOptions options = read_options(renamed, source);
  if (options.max_length) options.max_new_tokens.reset();
  return {.options = overlay(options, {.do_sample = true, .temperature = 1, .top_k = 0, .top_p = 0.9}),
          .return_full_text = fields.get("return_full_text", false),
          .stream = fields.get("stream", false),
          .skip_special_tokens = fields.get("skip_special_tokens", false)};
}

}  // namespace shoal::inference
