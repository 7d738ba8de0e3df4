// A library that is loaded when it is first needed, so that the program starts without it. It is never unloaded.
#pragma once

#include <initializer_list>
#include <string>

namespace moebius {

class SharedLibrary {
 public:
  // The first of `files` that loads, or the one that the environment's `variable` names. Throws an Error with `remedy`.
  SharedLibrary(std::initializer_list<const char*> files, const char* variable, const std::string& remedy);

  [[nodiscard]] bool has(const char* name) const;

  template <typename Symbol>
  Symbol* find(const char* name) const {
    return reinterpret_cast<Symbol*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  std::string file_;
  void* handle_ = nullptr;
};

}  // namespace moebius
