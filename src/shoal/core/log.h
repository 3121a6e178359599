#pragma once

#include <string_view>

#include "shoal/core/error.h"

namespace shoal {

// All ranks would log the same messages, so every rank but the first mutes its log.
void mute_log(bool muted);

// Writes one whole line to standard error, unless muted.
void log_line(std::string_view line);

template <typename... Parts>
void log_info(const Parts&... message) {
  log_line(concat(message...));
}

template <typename... Parts>
void log_warning(const Parts&... message) {
  log_line(concat("warning: ", message...));
}

}  // namespace shoal
