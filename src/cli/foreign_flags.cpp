#include "cli/foreign_flags.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "launch/foreign_options.h"

namespace moebius {
namespace {

constexpr std::string_view kModelNames = "--model --model-path";

constexpr std::string_view kKeyNames = "--api-key --admin-api-key";

// One word that may be a flag, and the words after it.
class Flag {
 public:
  explicit Flag(std::span<const char* const>& rest) : rest_(rest), word_(rest.front()) {
    rest_ = rest_.subspan(1);
    name_ = word_.substr(0, word_.find('='));
    if (name_.starts_with("--")) {
      std::ranges::replace(name_, '_', '-');
    }
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool has_attached_value() const { return word_.size() > name_.size(); }
  [[nodiscard]] std::string respelt(std::string_view name) const {
    return std::string(name) + word_.substr(name_.size());
  }

  [[nodiscard]] std::optional<std::string> peek_value() const {
    if (has_attached_value()) {
      return word_.substr(name_.size() + 1);
    }
    return rest_.empty() ? std::nullopt : std::optional<std::string>(rest_.front());
  }

  std::string take_value() {
    const std::optional<std::string> value = peek_value();
    if (!value || value->starts_with("--")) {
      throw UnsupportedFlag(name_ + " needs a value");
    }
    rest_ = rest_.subspan(has_attached_value() ? 0 : 1);
    return *value;
  }

  // If a script's variable is empty, the flag after it must not become the key.
  std::string take_key() {
    std::string key = has_attached_value() ? peek_value().value_or("") : take_value();
    if (key.empty()) {
      throw UnsupportedFlag(name_ + " needs a value");
    }
    return key;
  }

 private:
  std::span<const char* const>& rest_;
  std::string word_;
  std::string name_;
};

}  // namespace

TranslatedLine::TranslatedLine(std::span<const char* const> given) {
  // Only this command stands in for the other engines; the rest may have a --seed of their own.
  const bool serves = !given.empty() && std::string_view(given.front()) == "serve";
  std::optional<std::string> ranks;
  std::string expert_size = "1";
  while (!given.empty() && std::string_view(given.front()) != "--") {
    Flag flag(given);
    const std::string ours(own_flag_for(flag.name()));
    if (is_among(ours, kModelNames)) {
      words_.push_back(flag.take_value());
    } else if (!serves) {
      words_.push_back(flag.respelt(ours));
    } else if (is_expert_size(ours)) {
      expert_size = flag.take_value();
    } else if (is_among(ours, kKeyNames)) {
      words_.push_back(ours + "=" + flag.take_key());
    } else if (!accept_if_fixed(ours, ours, [&flag] { return flag.take_value(); }) &&
               (!is_needless(ours) || flag.has_attached_value())) {
      ranks = ours == "--ranks" ? flag.peek_value() : ranks;
      words_.push_back(flag.respelt(ours));
    }
    if (ours != flag.name()) {
      renamings_.push_back({flag.name(), ours});
    }
  }
  words_.insert(words_.end(), given.begin(), given.end());
  check_expert_size(expert_size, ranks);
}

std::string TranslatedLine::explain(std::string error) const {
  for (const Renaming& renaming : renamings_) {
    if (error.find(renaming.ours) != std::string::npos) {
      error += " (" + renaming.ours + " was given as " + renaming.given + ")";
    }
  }
  return error;
}

}  // namespace moebius
