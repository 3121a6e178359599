// usage: tokenizer_driver MODEL_FOLDER < {"texts": [...], "ids": [[...], ...]}
// Prints everything that the tokenizer says about the texts and the id lists, as JSON.

#include <iostream>

#include "shoal/core/error.h"
#include "shoal/core/json.h"
#include "shoal/io/text/tokenizer.h"

namespace shoal::text {
namespace {

Json answer(const fs::path& folder, const Json& request) {
  const Tokenizer tokenizer(folder);
  Json reply = {{"size", tokenizer.size()}};
  if (tokenizer.end_token()) reply["end_token"] = *tokenizer.end_token();
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (tokenizer.is_special(id)) reply["special"].push_back(id);
  }
  for (const std::string text : request["texts"]) {
    reply["plain"].push_back(tokenizer.encode(text, false));
    Json tokens = Json::array();
    for (const auto& token : tokenizer.encode_with_offsets(text, true)) {
      tokens.push_back({token.id, token.begin, token.end});
    }
    reply["tokens"].push_back(std::move(tokens));
  }
  for (const Json& ids : request["ids"]) {
    reply["decoded"].push_back(tokenizer.decode(ids.get<std::vector<int32_t>>()));
  }
  return reply;
}

}  // namespace
}  // namespace shoal::text

int main(int argc, char** argv) try {
  shoal::require(argc == 2, "usage: tokenizer_driver MODEL_FOLDER");
  std::cout << shoal::text::answer(argv[1], shoal::read_json_file("/dev/stdin")) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
