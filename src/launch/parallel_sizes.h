// Turns the sizes that vLLM and SGLang give to each kind of parallelism into a number of ranks. They never pin a
// layout.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace moebius {

struct ParallelSizes {
  // These two are as given, and their own options refuse them if they are no numbers.
  std::optional<std::string> ranks;
  std::optional<std::string> max_num_seqs;
  bool ranks_are_all = false;  // they were given by our name, and not as the size of TP

  int data = 1;
  std::optional<int> data_on_this_node;
  int expert = 1;
  bool data_is_within_tensor = false;  // SGLang's --enable-dp-attention; otherwise the two sizes multiply
  bool expert_parallel = false;

  // `flag` is one of those with Verdict::kSizes. Throws an Error, which does not name it, if the value is wrong.
  void set(std::string_view flag, const std::string& value);
};

// Each is set if it is to differ from what was given.
struct RankChoice {
  std::optional<int> ranks;
  std::optional<int> max_num_seqs;
  std::optional<std::string> warning;
};

// Throws an Error if the sizes contradict each other.
RankChoice choose_ranks(const ParallelSizes& sizes);

}  // namespace moebius
