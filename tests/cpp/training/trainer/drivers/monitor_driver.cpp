// usage: monitor_driver CONFIG OUTPUT_FOLDER [TAG VALUE SAMPLES]...
// Records the points through the monitors that the config enables.

#include <iostream>
#include <string>

#include "shoal/core/error.h"
#include "shoal/io/config/resolve.h"
#include "shoal/training/trainer/monitor.h"

int main(int argc, char** argv) try {
  shoal::require(argc >= 3 && argc % 3 == 0, "wrong number of arguments");
  shoal::trainer::Monitors monitors(shoal::config::resolve_settings({.config = argv[1]}, 1).settings,
                                    argv[2]);
  for (int i = 3; i < argc; i += 3) {
    monitors.record(argv[i], std::stod(argv[i + 1]), std::stoll(argv[i + 2]));
    // Some flushes carry one point and some several.
    if (i % 2 == 1) monitors.flush();
  }
  monitors.flush();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
