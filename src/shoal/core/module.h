#pragma once

#include <string>

#include "shoal/core/file.h"

namespace shoal {

// An optional part of Shoal: lib/libshoal_NAME.so, beside the folder of the program. It is never unloaded.
class Module {
 public:
  static fs::path path_of(const std::string& name);

  // If the file or a library that it needs cannot be loaded, an InputError gives the system's reason.
  explicit Module(const std::string& name);

  // Null if the module does not export it.
  template <typename Function>
  Function* find(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  void* address_of(const char* symbol) const;

  void* handle_;
};

}  // namespace shoal
