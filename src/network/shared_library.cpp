#include "network/shared_library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <format>

#include "base/error.h"

namespace moebius {

SharedLibrary::SharedLibrary(std::initializer_list<const char*> files, const char* variable,
                             const std::string& remedy) {
  const char* chosen = std::getenv(variable);
  std::string first_error;
  for (const char* file : files) {
    file_ = chosen != nullptr && *chosen != '\0' ? chosen : file;
    handle_ = dlopen(file_.c_str(), RTLD_NOW | RTLD_GLOBAL);  // its own plug-ins need its symbols
    if (handle_ != nullptr) {
      return;
    }
    first_error = first_error.empty() ? dlerror() : first_error;
  }
  throw Error(std::format("cannot load {}; {}, or set {} to the path of its {}", first_error, remedy, variable,
                          *files.begin()));
}

bool SharedLibrary::has(const char* name) const { return dlsym(handle_, name) != nullptr; }

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) {
    throw Error(std::format("{} has no {}: it is another library, or too old", file_, name));
  }
  return address;
}

}  // namespace moebius
