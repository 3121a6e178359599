#include "shoal/core/module.h"

#include <dlfcn.h>

#include "shoal/core/error.h"

namespace shoal {
namespace {

// Returns the folder that holds lib/. This code may be running in its Python module, in bin/shoal or in
// lib/libshoal.so.
fs::path installation() {
  Dl_info own{};
  ::dladdr(reinterpret_cast<void*>(installation), &own);
  const fs::path file = own.dli_fname == nullptr ? "" : own.dli_fname;
  const bool is_library = file.filename().string().starts_with("libshoal.so");
  if (!is_library && file.extension() == ".so") return fs::canonical(file).parent_path();
  return (is_library ? fs::canonical(file) : fs::read_symlink("/proc/self/exe")).parent_path().parent_path();
}

}  // namespace

fs::path Module::path_of(const std::string& name) {
  return installation() / "lib" / concat("libshoal_", name, ".so");
}

// RTLD_GLOBAL is needed because Open MPI's own plug-ins look up its symbols globally.
Module::Module(const std::string& name) : handle_(::dlopen(path_of(name).c_str(), RTLD_NOW | RTLD_GLOBAL)) {
  if (handle_ == nullptr) reject("cannot load ", path_of(name), ": ", ::dlerror());
}

void* Module::address_of(const char* symbol) const { return ::dlsym(handle_, symbol); }

}  // namespace shoal
