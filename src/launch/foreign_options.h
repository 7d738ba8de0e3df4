// Judges options written for vLLM or SGLang: each is one of ours, or needless, or ignored with a warning, or refused.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "launch/foreign_table.h"
#include "launch/node_flags.h"
#include "launch/parallel_sizes.h"

namespace moebius {

struct Setting {
  std::string flag;
  std::string value;
};

// Is shown every option of a launch in turn, ours too.
class ForeignOptions {
 public:
  // Returns the setting of ours that it stands for, if any. Messages call it `given_as`.
  std::optional<Setting> take(const Setting& given, const std::string& given_as);
  // After the last: the settings that follow from several together.
  std::vector<Setting> finish();

  void refuse(std::string reason) { refusals_.push_back(std::move(reason)); }
  [[nodiscard]] const std::vector<std::string>& refusals() const { return refusals_; }
  // One for each reason, with all the flags that it covers.
  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  void judge(const ForeignFlag& flag, const Setting& given, const std::string& given_as);
  void ignore(const std::string& given_as, std::string_view reason);

  ParallelSizes sizes_;
  NodeFlags nodes_;
  std::vector<std::string> refusals_;
  std::vector<std::pair<std::string_view, std::vector<std::string>>> ignored_;  // by reason
  std::optional<std::string> sizes_warning_;
};

// Our name for `flag`, which is `flag` itself unless it is another engine's for one of ours.
std::string_view own_flag_for(std::string_view flag);
// Null unless it is a flag that we have no option for.
const ForeignFlag* find_foreign_flag(std::string_view flag);
// Those of both tables.
std::vector<std::string> foreign_flag_names();

// The one that the fewest edits lead to.
std::string nearest_name(std::string_view name, std::span<const std::string> names);
// The only one as it is, or else a count and a line for each.
std::string list_refusals(std::span<const std::string> refusals);

// `list` has a space between each word and the next.
bool is_among(std::string_view word, std::string_view list);

}  // namespace moebius
