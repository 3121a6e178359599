#pragma once

#include <stdexcept>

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

}  // namespace shoal
