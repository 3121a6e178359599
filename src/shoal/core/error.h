#pragma once

#include <memory>
#include <sstream>
#include <string>

#include "shoal/error.h"

namespace shoal {

// Thrown when another rank has died or left. The launcher prefers to report that rank's own failure.
class PeerLost : public Error {
 public:
  using Error::Error;
};

// Refers to any value that an output stream can print. The code has over a thousand messages, and through
// this type they share one function instead of each compiling a string stream of its own.
class Printable {
 public:
  template <typename Value>
  explicit Printable(const Value& value)
      : value_(static_cast<const void*>(std::addressof(value))),
        print_([](std::ostream& out, const void* held) { out << *static_cast<const Value*>(held); }) {}
  explicit Printable(const char* text)
      : value_(text),
        print_([](std::ostream& out, const void* held) { out << static_cast<const char*>(held); }) {}
  explicit Printable(std::ios_base& (&manipulator)(std::ios_base&)) : manipulator_(manipulator) {}

  void print(std::ostream& out) const {
    if (manipulator_ != nullptr) {
      out << manipulator_;
    } else {
      print_(out, value_);
    }
  }

 private:
  const void* value_ = nullptr;
  void (*print_)(std::ostream&, const void*) = nullptr;
  std::ios_base& (*manipulator_)(std::ios_base&) = nullptr;  // Such as std::hex, which is no object.
};

// These two are defined here, because the modules that are loaded at run time do not link this layer.
[[gnu::noinline]] inline std::string concat_parts(std::initializer_list<Printable> parts) {
  std::ostringstream out;
  for (const Printable& part : parts) part.print(out);
  return out.str();
}

template <typename Exception>
[[noreturn, gnu::noinline]] void throw_with(std::initializer_list<Printable> message) {
  throw Exception(concat_parts(message));
}

// Joins its arguments as an output stream would. A std::filesystem::path comes out in quotes.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  return concat_parts({Printable(parts)...});
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... message) {
  throw_with<Error>({Printable(message)...});
}

template <typename... Parts>
[[noreturn]] void reject(const Parts&... message) {
  throw_with<InputError>({Printable(message)...});
}

// Throws an Error unless `condition` holds. Use it for what only a bug or the environment can break.
template <typename... Parts>
void ensure(bool condition, const Parts&... message) {
  if (!condition) throw_with<Error>({Printable(message)...});
}

// Throws an InputError unless `condition` holds. Use it to check the user's input.
template <typename... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw_with<InputError>({Printable(message)...});
}

}  // namespace shoal
