#include "cli/flag_names.h"

#include <algorithm>
#include <cctype>
#include <format>
#include <vector>

#include "base/error.h"
#include "launch/foreign_options.h"
#include "launch/option.h"

namespace moebius {
namespace {

std::optional<Arity> arity_of(std::string_view name, const OwnFlags& own) {
  if (const auto ours = own.find(own_flag_for(name)); ours != own.end()) {
    return ours->second;
  }
  if (const ForeignFlag* foreign = find_foreign_flag(name)) {
    return foreign->arity;
  }
  return is_model_flag(name) ? std::optional(Arity::kOne) : std::nullopt;
}

std::vector<std::string> all_flag_names(const OwnFlags& own) {
  std::vector<std::string> names{"--model-path", "--model"};
  for (const auto& flag : own) {
    names.push_back(flag.first);
  }
  const std::vector<std::string> foreign = foreign_flag_names();
  names.insert(names.end(), foreign.begin(), foreign.end());
  return names;
}

}  // namespace

bool looks_like_flag(std::string_view word) {
  const std::size_t dashes = word.find_first_not_of('-');
  return (dashes == 1 || dashes == 2) && std::isalpha(static_cast<unsigned char>(word[dashes])) != 0 &&
         word.substr(0, word.find('=')).find(' ') == std::string_view::npos;
}

FlagWord split_flag(std::string_view word) {
  if (word.size() == 3 && word.starts_with("-O")) {  // vLLM's -O3
    return {.name = "-O", .value = std::string(word.substr(2))};
  }
  FlagWord flag;
  if (const std::size_t equals = word.find('='); equals != std::string_view::npos) {
    flag.value = word.substr(equals + 1);
    word = word.substr(0, equals);
  }
  flag.name = word.substr(0, word.find('.'));
  flag.path = word.substr(flag.name.size());
  if (flag.name.starts_with("--")) {
    std::ranges::replace(flag.name, '_', '-');
  }
  return flag;
}

bool is_model_flag(std::string_view name) { return is_among(name, "--model --model-path"); }

KnownFlag find_flag(const std::string& name, const OwnFlags& own) {
  if (const std::optional<Arity> arity = arity_of(name, own)) {
    return {name, *arity};
  }
  if (name.starts_with("--") && arity_of(opposite_flag(name), own) == Arity::kNone) {
    // Dropping "no-" finds only a launch option, so that --mpi is no flag.
    if (name.starts_with("--no-") || find_option(opposite_flag(name)) != nullptr) {
      return {opposite_flag(name), Arity::kNone, true};
    }
  }
  const std::vector<std::string> names = all_flag_names(own);
  std::vector<std::string> longer;
  std::ranges::copy_if(names, std::back_inserter(longer),
                       [&](const std::string& known) { return name.starts_with("--") && known.starts_with(name); });
  if (longer.size() == 1) {
    return find_flag(longer.front(), own);
  }
  throw Error(
      std::format("there is no flag {}; the nearest is {}", name, nearest_name(name, longer.empty() ? names : longer)));
}

}  // namespace moebius
