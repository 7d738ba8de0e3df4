// Reads settings out of a config.json. Private to this folder.
#pragma once

#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace moebius {

// Far beyond any real model, and small enough that no size computed from them overflows.
inline constexpr int kMaxPositions = 1 << 30;
inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxWidth = 1 << 16;

// Each value is checked as it is read. Null counts as absent, but gets no default, as in transformers.
class Config {
 public:
  using Words = std::initializer_list<std::string_view>;

  // In messages, `path` comes before each key.
  explicit Config(nlohmann::json values, std::string file = "config.json", std::string path = {});

  [[nodiscard]] Config section(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  // How a message about it starts.
  [[nodiscard]] std::string name_of(std::string_view key) const;

  void add_defaults(std::string_view text);
  void override_with(const nlohmann::json& patch);
  [[nodiscard]] const nlohmann::json& overrides() const { return *overrides_; }

  [[nodiscard]] bool has(std::string_view key) const;
  // Some keys are refused unless a family asks for them; see refusals.h. This counts as asking.
  void ignore(std::string_view key) const { asked_.emplace(key); }
  [[nodiscard]] bool was_asked(std::string_view key) const { return asked_.contains(key); }
  [[nodiscard]] const nlohmann::json& at(std::string_view key) const;

  [[nodiscard]] int size(std::string_view key, int most) const;   // from 1
  [[nodiscard]] int count(std::string_view key, int most) const;  // from 0
  [[nodiscard]] int multiple(std::string_view key, int unit, int most) const;
  [[nodiscard]] double positive(std::string_view key) const;
  [[nodiscard]] double positive_or(std::string_view key, double otherwise) const;
  [[nodiscard]] float factor(std::string_view key) const { return static_cast<float>(positive(key)); }
  [[nodiscard]] bool flag(std::string_view key) const;
  [[nodiscard]] std::string text(std::string_view key) const;
  // An absent list is empty.
  [[nodiscard]] std::vector<std::string> texts(std::string_view key) const;
  // Which of `words` each layer has, from a list, or from a string with a letter for each. Overrides may have cut
  // layers off, so it may be longer.
  [[nodiscard]] std::vector<int> for_layers(std::string_view key, int layers, Words words) const;

  void expect(bool holds, std::string_view key, std::string_view wanted) const;
  void refuse_null(std::string_view key) const;
  // Refuses a setting that changes the architecture, unless it is absent or has the value that changes nothing.
  void refuse_unless(std::string_view key, const nlohmann::json& neutral, std::string_view feature) const;
  // `settings` is a JSON object. Each of its keys must be absent, or have the value that it has there.
  void require(std::string_view settings) const;

 private:
  [[nodiscard]] int whole(std::string_view key, int least, int most) const;

  std::shared_ptr<const nlohmann::json> values_;
  std::shared_ptr<const nlohmann::json> overrides_;
  std::string file_;
  std::string path_;
  mutable std::set<std::string, std::less<>> asked_;
};

}  // namespace moebius
