// generate_json MODEL SCHEMA: prints a reply that is an instance of the schema, through the public headers.
#include <iostream>

#include "shoal/generator.h"

int main(int argc, char** argv) try {
  if (argc != 3) throw shoal::InputError("usage: generate_json MODEL SCHEMA");
  const shoal::Ranks ranks;
  shoal::Generator generator(ranks, {.model = argv[1]});
  std::cout << generator.generate({"a"}, {.json_schema = argv[2]}).front().text << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
