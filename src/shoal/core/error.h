#pragma once

#include <sstream>
#include <string>

#include "shoal/error.h"

namespace shoal {

// Thrown when another rank has died or left. The launcher prefers to report that rank's own failure.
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

// Throws an Error unless `condition` holds. Use it for what only a bug or the environment can break.
template <typename... Parts>
void ensure(bool condition, const Parts&... message) {
  if (!condition) fail(message...);
}

// Throws an InputError unless `condition` holds. Use it to check the user's input.
template <typename... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) reject(message...);
}

}  // namespace shoal
