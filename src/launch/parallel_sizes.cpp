#include "launch/parallel_sizes.h"

#include <algorithm>
#include <bit>
#include <format>
#include <limits>

#include "base/error.h"
#include "base/limits.h"
#include "launch/foreign_options.h"
#include "launch/option_text.h"

namespace moebius {
namespace {

int read_size(const std::string& text) {
  return static_cast<int>(read_integer(text, {1, kMaxRanks, std::format("a number from 1 to {}", kMaxRanks)}));
}

std::optional<std::int64_t> count_in(const std::optional<std::string>& text) {
  try {
    return text ? std::optional(read_integer(*text, range_from(1))) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

void ParallelSizes::set(std::string_view flag, const std::string& value) {
  if (flag == "--enable-dp-attention") {
    data_is_within_tensor = read_boolean(value);
  } else if (find_foreign_flag(flag)->arity == Arity::kNone) {
    expert_parallel = read_boolean(value);
  } else if (is_among(flag, "--expert-parallel-size --ep-size --ep")) {
    expert = read_size(value);
  } else if (is_among(flag, "--data-parallel-size-local -dpl")) {
    data_on_this_node = read_size(value);
  } else {
    data = read_size(value);
  }
}

RankChoice choose_ranks(const ParallelSizes& sizes) {
  const std::optional<std::int64_t> given = count_in(sizes.ranks);
  if (sizes.ranks && (!given || *given > kMaxRanks)) {
    return {};
  }
  const bool multiplies = sizes.data > 1 && !sizes.ranks_are_all && !sizes.data_is_within_tensor;
  const int ranks = static_cast<int>(multiplies ? given.value_or(1) * sizes.data : given.value_or(sizes.data));
  if (ranks % sizes.data != 0) {
    throw Error(std::format("--dp-size {} is not supported: it must divide the {} ranks", sizes.data, ranks));
  }
  if (ranks % sizes.expert != 0) {
    throw Error(std::format("--ep-size {} is not supported: it must divide the number of ranks, which --tp-size gives",
                            sizes.expert));
  }
  RankChoice choice;
  if (sizes.data > 1 && ranks != given) {
    if (ranks > kMaxRanks || !std::has_single_bit(static_cast<unsigned>(ranks))) {
      throw Error(std::format("--dp-size {} makes {} ranks, and they must be a power of two up to {}", sizes.data,
                              ranks, kMaxRanks));
    }
    choice.ranks = ranks;
  }
  // There the limit is for each replica, and here it is for the server.
  if (const std::optional<std::int64_t> each = count_in(sizes.max_num_seqs); each && multiplies) {
    choice.max_num_seqs = static_cast<int>(std::min<std::int64_t>(*each * sizes.data, std::numeric_limits<int>::max()));
  }
  const auto is_partial = [ranks](int size) { return size > 1 && size < ranks; };
  if (is_partial(sizes.data) || is_partial(sizes.expert) || (multiplies && !sizes.expert_parallel)) {
    choice.warning = std::format(
        "the sizes of parallelism make {} ranks, which form no groups or replicas: all are in TP, or all in EP", ranks);
  }
  return choice;
}

}  // namespace moebius
