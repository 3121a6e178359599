#include "shoal/core/log.h"

#include <atomic>
#include <cstdio>

namespace shoal {
namespace {

std::atomic<bool> log_muted = false;

}  // namespace

void mute_log(bool muted) { log_muted = muted; }

void log_line(std::string_view line) {
  if (log_muted) return;
  // A single write keeps the lines of several processes from interleaving.
  const std::string text = std::string(line) + '\n';
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace shoal
