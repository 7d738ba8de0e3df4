// Lets a launch line written for vLLM or SGLang work: their flags become ours, or nothing, or an error that says why.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace moebius {

class TranslatedLine {
 public:
  // `given` is without the program's name. Throws an UnsupportedFlag.
  explicit TranslatedLine(std::span<const char* const> given);

  [[nodiscard]] const std::vector<std::string>& words() const { return words_; }

  // Adds, to an error that names one of our flags, the name that the user gave it by.
  [[nodiscard]] std::string explain(std::string error) const;

 private:
  struct Renaming {
    std::string given;
    std::string ours;
  };

  std::vector<std::string> words_;
  std::vector<Renaming> renamings_;
};

}  // namespace moebius
