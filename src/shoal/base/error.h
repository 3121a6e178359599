#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace shoal {

// Any failure. The program exits with 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Something that the user gave is wrong; the message names it and the remedy. The program exits with 2.
class InputError : public Error {
 public:
  using Error::Error;
};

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
