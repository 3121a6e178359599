// generate MODEL QUESTION...: answers all the questions in one batch.
#include <shoal/generator.h>

#include <iostream>
#include <span>

int main(int argc, char** argv) try {
  using shoal::Generator;
  if (argc < 3) throw shoal::InputError("usage: generate MODEL QUESTION...");
  const shoal::Ranks ranks;
  Generator generator(ranks, {.model = argv[1]});

  std::vector<Generator::Prompt> prompts;
  for (const char* question : std::span(argv + 2, argv + argc)) {
    prompts.emplace_back(std::vector<Generator::Message>{{"user", question}});
  }
  for (const auto& reply : generator.generate(prompts, {.max_new_tokens = 24, .temperature = 0})) {
    if (ranks.rank() == 0) std::cout << reply.text << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
