// dump_data samples|prompts|chat-prompts MODEL_FOLDER SEQ_LEN TEMPLATE_OR_EMPTY TRAIN_ON FILE...
// Prints the rows of the files as one JSON value.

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

Json dump(const std::vector<std::string>& arguments) {
  data::DataOptions options{.files = {arguments.begin() + 5, arguments.end()},
                            .model_folder = arguments[1],
                            .vocabulary_size = std::numeric_limits<int32_t>::max(),
                            .seq_len = std::stoll(arguments[2]),
                            .train_on = data::parse_train_on(arguments[4])};
  if (!arguments[3].empty()) options.chat_template = arguments[3];
  if (arguments[0] == "samples") return dump_samples(options);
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
