#pragma once

#include <chrono>

#include "shoal/core/rank_environment.h"
#include "shoal/core/strings.h"

namespace shoal::comm {

struct Timeouts {
  std::chrono::seconds join{300};    // For all ranks to start.
  std::chrono::seconds stall{1800};  // For a living rank to make its call. Zero is no limit.
  std::chrono::seconds link{60};     // For any sign of life from another host.
};

// This is inline because the launcher calls it too, and does not link this library.
inline Timeouts timeouts_from_environment() {
  const auto seconds_from = [](const char* variable, int minimum, std::chrono::seconds usual) {
    const std::optional<std::string> text = environment(variable);
    return text ? std::chrono::seconds(parse_variable(variable, *text, minimum)) : usual;
  };
  const Timeouts usual;
  return {.join = seconds_from("SHOAL_JOIN_TIMEOUT", 1, usual.join),
          .stall = seconds_from("SHOAL_STALL_TIMEOUT", 0, usual.stall),
          .link = seconds_from("SHOAL_LINK_TIMEOUT", 2, usual.link)};
}

}  // namespace shoal::comm
