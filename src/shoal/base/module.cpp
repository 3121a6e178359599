#include "shoal/base/module.h"

#include <dlfcn.h>

#include "shoal/base/error.h"

namespace shoal {

fs::path Module::path_of(const std::string& name) {
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib" /
         concat("libshoal_", name, ".so");
}

// Globally, because Open MPI's own plug-ins look for its symbols there.
Module::Module(const std::string& name) : handle_(::dlopen(path_of(name).c_str(), RTLD_NOW | RTLD_GLOBAL)) {
  if (handle_ == nullptr) reject("cannot load ", path_of(name), ": ", ::dlerror());
}

void* Module::address_of(const char* symbol) const { return ::dlsym(handle_, symbol); }

}  // namespace shoal
