// Lets a launch line written for vLLM or SGLang work: their flags become ours, or a warning, or a refusal that says
// why.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/config_file.h"
#include "cli/flag_names.h"
#include "launch/foreign_options.h"

namespace moebius {

class TranslatedLine {
 public:
  // `given` is without the program's name. Only `serve` stands in for the other engines, and the other commands get
  // just their names for our flags.
  TranslatedLine(std::span<const std::string> given, OwnFlags own);

  // Without what was refused.
  [[nodiscard]] const std::vector<std::string>& words() const { return words_; }
  [[nodiscard]] const std::vector<std::string>& refusals() const { return foreign_.refusals(); }
  [[nodiscard]] std::vector<std::string> warnings() const { return foreign_.warnings(); }

  // Adds, to an error that names one of our flags, the name that the user gave it by.
  [[nodiscard]] std::string explain(std::string error) const;

 private:
  using Words = std::span<const std::string>;

  void rename(Words given);
  void translate_configs(Words given);
  void translate_entry(const ConfigEntry& entry);
  void translate(Words given);
  void translate_flag(Words& rest);
  void take_flag(const FlagWord& word, const KnownFlag& flag, std::vector<std::string> values);
  void take_setting(Setting setting, const std::string& given_as, const std::string& path);
  void place_model();
  void write_lists();

  OwnFlags own_;
  ForeignOptions foreign_;
  std::vector<std::string> words_;
  std::map<std::string, std::string> renamings_;           // the name given, by ours
  std::map<std::string, std::vector<std::string>> lists_;  // of the flags with many values, as last given
  std::map<std::string, std::string> objects_;             // of the flags that take JSON, so far
  std::vector<std::string> models_;                        // the words that belong to no flag
  std::optional<std::string> model_by_flag_;
  std::vector<Setting> list_ends_;  // on the command line, any of which may be the model
  bool key_may_be_stray_ = false;   // one of `models_` came right after a key
};

}  // namespace moebius
