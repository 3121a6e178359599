#pragma once

#include <string>

#include "shoal/core/file.h"

namespace shoal {

// An optional shared library, lib/libshoal_NAME.so, that is loaded on demand and never unloaded.
class Module {
 public:
  static fs::path path_of(const std::string& name);

  // Throws an InputError with the system's reason if the file or one of its dependencies cannot be loaded.
  explicit Module(const std::string& name);

  // Returns null if the module does not export the symbol.
  template <typename Function>
  Function* find(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  void* address_of(const char* symbol) const;

  void* handle_;
};

}  // namespace shoal
