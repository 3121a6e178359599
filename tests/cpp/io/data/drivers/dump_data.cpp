// dump_data MODE MODEL_FOLDER SEQ_LEN TEMPLATE_OR_EMPTY TRAIN_ON FILE...
// Prints the rows of the files as one JSON value. MODE is samples, prompts, chat-prompts, or an objective
// with an optional value of --long-rows, as in dpo:truncate. GRPO's replies have at most 8 tokens.

#include <iostream>
#include <limits>

#include "shoal/core/error.h"
#include "shoal/core/json.h"
#include "shoal/io/data/dataset.h"
#include "shoal/io/data/prompts.h"

namespace {

using namespace shoal;

Json dump_samples(const data::DataOptions& options) {
  const data::Dataset dataset(options);
  Json rows = Json::array();
  for (int64_t row = 0; row < dataset.size(); ++row) {
    const auto [ids, labels] = dataset.sample(row);
    const std::string preview = dataset.preview(row, /*colour=*/false);
    rows.push_back({{"ids", ids}, {"labels", labels}, {"marked", preview.substr(preview.find('\n') + 1)}});
  }
  return {{"summary", dataset.summary()}, {"end_tokens", dataset.end_tokens()}, {"rows", rows}};
}

Json dump_prompted(const data::DataOptions& options) {
  const data::Dataset dataset(options);
  dataset.require_whole_replies();
  if (const auto fault = dataset.never_ending_replies()) reject(*fault);
  Json rows = Json::array();
  Json lengths = Json::array();
  for (int64_t row = 0; row < dataset.size(); ++row) {
    if (options.objective == data::ObjectiveKind::Dpo) {
      const auto [prompt, chosen, rejected] = dataset.pair(row);
      rows.push_back({prompt, chosen, rejected});
    } else if (options.objective == data::ObjectiveKind::Kto) {
      const auto [prompt, completion, desirable, is_half_of_pair] = dataset.labelled(row);
      rows.push_back({prompt, completion, desirable});
    } else {
      const auto [prompt, fields] = dataset.prompt(row);
      rows.push_back({prompt, fields});
    }
    lengths.push_back({dataset.tokens(row), dataset.supervised_tokens(row)});
  }
  return {{"summary", dataset.summary()},
          {"fingerprint", dataset.fingerprint()},
          {"longest", dataset.longest_row()},
          {"preview", dataset.preview(0, /*colour=*/false)},
          {"lengths", lengths},
          {"rows", rows}};
}

Json dump(const std::vector<std::string>& arguments) {
  data::DataOptions options{.files = {arguments.begin() + 5, arguments.end()},
                            .model_folder = arguments[1],
                            .vocabulary_size = std::numeric_limits<int32_t>::max(),
                            .seq_len = std::stoll(arguments[2]),
                            .train_on = data::parse_train_on(arguments[4])};
  if (!arguments[3].empty()) options.chat_template = arguments[3];
  if (arguments[0] == "samples") return dump_samples(options);
  if (const std::string& mode = arguments[0]; !mode.ends_with("prompts")) {
    const size_t colon = mode.find(':');
    options.objective = data::parse_objective(mode.substr(0, colon));
    if (colon != std::string::npos) options.long_rows = data::parse_long_rows(mode.substr(colon + 1));
    options.max_new_tokens = 8;
    return dump_prompted(options);
  }
  return data::read_prompts(options.files[0], {.model_folder = options.model_folder,
                                               .chat_template = options.chat_template,
                                               .chat = arguments[0] == "chat-prompts"});
}

}  // namespace

int main(int count, char** arguments) try {
  ensure(count >= 7, "too few arguments");
  std::cout << dump({arguments + 1, arguments + count}) << '\n';
} catch (const InputError& error) {
  std::cerr << error.what() << '\n';
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
