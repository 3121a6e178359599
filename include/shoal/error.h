#pragma once

#include <stdexcept>

namespace shoal {

// The base of Shoal's exceptions. The program exits with code 1 on it.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The user's input is wrong. The message names it and the remedy, and the program exits with code 2.
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace shoal
