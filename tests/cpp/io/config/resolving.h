#pragma once

#include <string>
#include <string_view>

#include "shoal/io/config/resolve.h"
#include "support/scratch.h"

namespace shoal::config {

struct Outcome : TrainSettings {
  std::string description;
  std::string log;
};

// Resolves `text` as the file ds.json.
inline Outcome resolve(std::string_view text, TrainFlags flags = {}, int ranks = 1) {
  const testing::ScratchFolder folder;
  flags.config = folder.write("ds.json", text);
  ::testing::internal::CaptureStderr();
  try {
    const Resolved resolved = resolve_settings(flags, ranks);
    return {resolved.settings, resolved.description, ::testing::internal::GetCapturedStderr()};
  } catch (...) {
    ::testing::internal::GetCapturedStderr();
    throw;
  }
}

// The message with which `text` is rejected.
inline std::string rejection(std::string_view text, const TrainFlags& flags = {}, int ranks = 1) {
  try {
    resolve(text, flags, ranks);
  } catch (const InputError& error) {
    return error.what();
  }
  return "accepted";
}

inline fs::path repository() { return fs::path(__FILE__).parent_path() / "../../../.."; }

}  // namespace shoal::config
