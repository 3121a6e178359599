#pragma once

#include <sstream>
#include <string>

#include "shoal/error.h"

namespace shoal {

// Another rank died or left. It follows from a failure elsewhere, which is the one worth reporting.
class PeerLost : public Error {
 public:
  using Error::Error;
};

// Joins its arguments as an output stream would. A std::filesystem::path comes out in quotes.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... message) {
  throw Error(concat(message...));
}

template <typename... Parts>
[[noreturn]] void reject(const Parts&... message) {
  throw InputError(concat(message...));
}

// For conditions that only a bug or the environment can break.
template <typename... Parts>
void ensure(bool condition, const Parts&... message) {
  if (!condition) fail(message...);
}

// For conditions on what the user gave.
template <typename... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) reject(message...);
}

}  // namespace shoal
