// replay_inputs TARGET FOLDER FILE...: prints "accepted" or the refusal for each file, and fails on any other
// error.
#include <iostream>

#include "shoal/core/json.h"
#include "shoal/core/log.h"
#include "targets.h"

int main(int argc, char** argv) try {
  using namespace shoal;
  require(argc > 3, "usage: replay_inputs TARGET FOLDER FILE...");
  mute_log(true);
  const fuzz::Target target = fuzz::target_named(argv[1]);
  for (const char* file : std::span(argv + 3, argv + argc)) {
    const std::string bytes = read_file(file);
    Json outcome = "accepted";
    try {
      target(bytes, argv[2]);
    } catch (const InputError& error) {
      outcome = error.what();
    }
    std::cout << outcome.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
