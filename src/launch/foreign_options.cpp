#include "launch/foreign_options.h"

#include <algorithm>
#include <format>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "launch/option_text.h"

namespace moebius {
namespace {

template <typename Row>
const Row* row_for(std::string_view name, std::span<const Row> table) {
  const auto row = std::ranges::find_if(table, [name](const Row& entry) { return is_among(name, entry.names); });
  return row == table.end() ? nullptr : &*row;
}

template <typename Row>
void add_names(std::span<const Row> table, std::vector<std::string>& names) {
  for (const Row& row : table) {
    for (const auto name : std::views::split(row.names, ' ')) {
      names.emplace_back(name.begin(), name.end());
    }
  }
}

std::size_t edits_between(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::optional<Setting> ForeignOptions::take(const Setting& given, const std::string& given_as) {
  const auto& [flag, value] = given;
  if (const ForeignFlag* foreign = find_foreign_flag(flag)) {
    try {
      judge(*foreign, given, given_as);
    } catch (const Error& error) {
      refuse(given_as + ": " + error.what());
    }
    return std::nullopt;
  }
  if (flag == "--chunked-prefill-size" && value == "-1") {
    ignore(given_as + " -1", "a prompt longer than a step is always prefilled in chunks");
    return std::nullopt;
  }
  if (flag == "--load-format" && is_among(value, "fastsafetensors runai_streamer instanttensor")) {
    ignore(given_as + " " + value, "Moebius has its own reader of safetensors");
    return Setting{flag, "auto"};
  }
  Setting ours{std::string(own_flag_for(flag)), value};
  if (flag == "--sampling-defaults" && is_among(value, "model openai")) {
    ours.value = value == "model" ? "auto" : "vllm";
  } else if (ours.flag == "--ranks") {
    sizes_.ranks = value;
    sizes_.ranks_are_all = flag == ours.flag;
  } else if (ours.flag == "--max-num-seqs") {
    sizes_.max_num_seqs = value;
  } else if (is_among(ours.flag, "--nnodes --node-rank --dist-init-addr")) {
    nodes_.set(ours.flag, value);
    return std::nullopt;
  }
  return ours;
}

void ForeignOptions::judge(const ForeignFlag& flag, const Setting& given, const std::string& given_as) {
  const std::string value = flag.arity == Arity::kNone ? std::format("{}", read_boolean(given.value)) : given.value;
  if (flag.needless == kAnyValue || is_among(value, flag.needless)) {
    return;
  }
  if (flag.otherwise == Verdict::kSizes) {
    sizes_.set(given.flag, value);
  } else if (flag.otherwise == Verdict::kNodes) {
    nodes_.set(given.flag, value);
  } else if (flag.otherwise == Verdict::kIgnored) {
    ignore(given_as, flag.reason);
  } else {
    // Only a value that could have been right is shown, and so never a token.
    const bool shows_value = flag.arity == Arity::kOne && !flag.needless.empty();
    refuse(std::format("{}{} is not supported: {}", given_as, shows_value ? " " + value : "", flag.reason));
  }
}

void ForeignOptions::ignore(const std::string& given_as, std::string_view reason) {
  auto group = std::ranges::find(ignored_, reason, &decltype(ignored_)::value_type::first);
  std::vector<std::string>& flags =
      (group == ignored_.end() ? ignored_.emplace_back(reason, std::vector<std::string>()) : *group).second;
  if (std::ranges::count(flags, given_as) == 0) {
    flags.push_back(given_as);
  }
}

std::vector<Setting> ForeignOptions::finish() {
  std::vector<Setting> settings;
  try {
    const RankChoice choice = choose_ranks(sizes_);
    sizes_warning_ = choice.warning;
    if (choice.ranks) {
      settings.push_back({"--ranks", std::to_string(*choice.ranks)});
    }
    if (choice.max_num_seqs) {
      settings.push_back({"--max-num-seqs", std::to_string(*choice.max_num_seqs)});
    }
    const NodeFlags nodes = choose_nodes(nodes_, sizes_);
    for (const auto& [flag, value] :
         {std::pair{"--nnodes", nodes.nodes}, {"--node-rank", nodes.node}, {"--dist-init-addr", nodes.address}}) {
      if (value) {
        settings.push_back({flag, *value});
      }
    }
  } catch (const Error& error) {
    refuse(error.what());
  }
  return settings;
}

std::vector<std::string> ForeignOptions::warnings() const {
  std::vector<std::string> lines;
  for (const auto& [reason, flags] : ignored_) {
    std::string& line = lines.emplace_back();
    for (const std::string& flag : flags) {
      line.append(line.empty() ? "ignoring " : ", ").append(flag);
    }
    line.append(": ").append(reason);
  }
  if (sizes_warning_) {
    lines.push_back(*sizes_warning_);
  }
  return lines;
}

std::string_view own_flag_for(std::string_view flag) {
  const Synonym* synonym = row_for(flag, synonyms());
  return synonym == nullptr ? flag : synonym->ours;
}

const ForeignFlag* find_foreign_flag(std::string_view flag) { return row_for(flag, foreign_flags()); }

std::vector<std::string> foreign_flag_names() {
  std::vector<std::string> names;
  add_names(synonyms(), names);
  add_names(foreign_flags(), names);
  return names;
}

std::string nearest_name(std::string_view name, std::span<const std::string> names) {
  constexpr std::size_t kLongestName = 64;
  return std::ranges::min(
      names, {}, [name](const std::string& known) { return edits_between(name.substr(0, kLongestName), known); });
}

std::string list_refusals(std::span<const std::string> refusals) {
  if (refusals.size() == 1) {
    return refusals.front();
  }
  std::string text = std::format("{} options cannot be used:", refusals.size());
  for (const std::string& refusal : refusals) {
    text.append("\n  ").append(refusal);
  }
  return text;
}

bool is_among(std::string_view word, std::string_view list) {
  return !word.empty() && word.find(' ') == std::string_view::npos &&
         std::string(" ").append(list).append(" ").find(std::string(" ").append(word).append(" ")) != std::string::npos;
}

}  // namespace moebius
