#include "cli/advice.h"

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace moebius {
namespace {

constexpr std::string_view kFirstRemedy = "; ";
constexpr std::string_view kOtherRemedy = ", or ";

std::size_t next_remedy(const std::string& error, std::size_t from) {
  return std::min({error.find(kFirstRemedy, from), error.find(kOtherRemedy, from), error.size()});
}

bool names_flag(const std::string& text, const std::function<bool(const std::string&)>& is_lacking) {
  for (std::size_t at = text.find(" --"); at != std::string::npos; at = text.find(" --", at + 1)) {
    const std::size_t end = text.find_first_not_of("-abcdefghijklmnopqrstuvwxyz", at + 1);
    if (is_lacking(text.substr(at + 1, end - at - 1))) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::string drop_advice(const std::string& error, const std::function<bool(const std::string& flag)>& is_lacking) {
  std::size_t at = next_remedy(error, 0);
  std::string kept = error.substr(0, at);
  bool opens = false;  // whether the next remedy to be kept is the first of its alternatives
  while (at < error.size()) {
    const bool is_first = error[at] == kFirstRemedy.front();
    const std::size_t start = at + (is_first ? kFirstRemedy : kOtherRemedy).size();
    at = next_remedy(error, start);
    opens = opens || is_first;
    if (const std::string remedy = error.substr(start, at - start); !names_flag(" " + remedy, is_lacking)) {
      kept.append(opens ? kFirstRemedy : kOtherRemedy).append(remedy);
      opens = false;
    }
  }
  return kept;
}

std::string fit_advice(const std::string& error, const CLI::App& app) {
  const CLI::App* command = &app;
  while (!command->get_subcommands().empty()) {
    command = command->get_subcommands().front();
  }
  const CLI::App& serve = *app.get_subcommand("serve");
  return drop_advice(error, [&](const std::string& flag) {
    return serve.get_option_no_throw(flag) != nullptr && command->get_option_no_throw(flag) == nullptr;
  });
}

std::function<std::string(const std::string& error)> advice_fitter(const CLI::App& command) {
  const CLI::App* app = &command;
  while (app->get_parent() != nullptr) {
    app = app->get_parent();
  }
  return [app](const std::string& error) { return fit_advice(error, *app); };
}

}  // namespace moebius
