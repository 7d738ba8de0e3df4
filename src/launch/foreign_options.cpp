// docs/flags.md lists these tables.
#include "launch/foreign_options.h"

#include <algorithm>
#include <array>
#include <format>

namespace moebius {
namespace {

// In the tables, a string of names or values has a space between each and the next.
struct Synonym {
  std::string_view names;
  std::string_view ours;
};

constexpr auto kSynonyms = std::to_array<Synonym>({
    {"--tensor-parallel-size -tp --tp-size --tp", "--ranks"},
    {"-q", "--quantization"},
    {"--context-length", "--max-model-len"},
    {"--mem-fraction-static", "--gpu-memory-utilization"},
    {"--max-running-requests", "--max-num-seqs"},
    {"--chunked-prefill-size", "--max-num-batched-tokens"},
    {"--max-total-tokens", "--kv-cache-tokens"},
    {"--max-mamba-cache-size", "--state-cache-size"},
    {"--json-model-override-args", "--hf-overrides"},
    {"--disable-radix-cache", "--no-enable-prefix-caching"},
    {"--disable-cuda-graph", "--enforce-eager"},
    {"--no-enable-log-requests --disable-uvicorn-access-log", "--disable-log-requests"},
});

constexpr std::string_view kNeedlessNames =
    "--trust-remote-code --no-trust-remote-code --enable-auto-tool-choice --enable-chunked-prefill "
    "--enable-expert-parallel -ep --enable-ep-moe --enable-dp-attention "
    "--enable-sleep-mode --async-scheduling --enable-metrics --enable-request-id-headers --enable-log-requests "
    "--log-requests --enable-p2p-check --skip-server-warmup --enable-reasoning --disable-custom-all-reduce";

// A flag that is needless with one of `values`, and otherwise an error. With no values it is always an error.
struct Fixed {
  std::string_view names;
  std::string_view values;
  std::string_view reason;
};

constexpr std::string_view kAnyValue = "*";

constexpr auto kFixed = std::to_array<Fixed>({
    {"--dtype", "auto bfloat16", "activations, and weights that are not quantized, are BF16"},
    {"--pipeline-parallel-size -pp --pp-size", "1", "there is no pipeline parallelism; give all the GPUs to --ranks"},
    {"--data-parallel-size -dp --dp-size --dp", "1",
     "give all the GPUs to --ranks, whose EP layout has data-parallel attention, or run several servers"},
    {"--nnodes", "1", "start a process for each rank with mpiexec or srun; see docs/nodes.md"},
    {"--node-rank", "0", "start a process for each rank with mpiexec or srun; see docs/nodes.md"},
    {"--distributed-executor-backend", "mp uni", "ranks are threads of one process, or processes of mpiexec or srun"},
    {"--block-size --page-size", "16", "a KV page has 16 tokens"},
    {"--swap-space", kAnyValue, ""},
    {"--cpu-offload-gb", "0", "weights stay on the GPUs"},
    {"--tokenizer-mode", "auto hf", "the tokenizer is the model's tokenizer.json"},
    {"--generation-config", "auto", "defaults come from the model's generation_config.json"},
    {"--guided-decoding-backend --grammar-backend", "auto guidance llguidance", "grammars are llguidance's"},
    {"--scheduling-policy --schedule-policy", "fcfs", "requests are served in order of arrival"},
    {"--task --runner", "auto generate", "only generation is served"},
    {"--max-logprobs", "0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20",
     "a request may ask for up to 20 logprobs"},
    {"--uvicorn-log-level", kAnyValue, ""},
    {"--enable-lora --lora-modules --lora-paths", "", "merge the adapter into the checkpoint"},
    {"--speculative-config --speculative-algorithm", "", "there is no speculative decoding"},
    {"--tokenizer --tokenizer-path", "", "the tokenizer is the model's tokenizer.json"},
    {"--seed --random-seed", "", "send `seed` in each request"},
    {"--ssl-keyfile --ssl-certfile", "", "put a proxy in front for TLS"},
    {"--allowed-origins", "", "pages of other origins are not served; put a proxy in front for CORS"},
});

constexpr std::string_view kExpertSizeNames = "--expert-parallel-size --ep-size --ep";

template <typename Table>
const Table::value_type* row_for(std::string_view name, const Table& table) {
  const auto row = std::ranges::find_if(table, [name](const auto& entry) { return is_among(name, entry.names); });
  return row == table.end() ? nullptr : &*row;
}

}  // namespace

std::string_view own_flag_for(std::string_view flag) {
  const Synonym* synonym = row_for(flag, kSynonyms);
  return synonym == nullptr ? flag : synonym->ours;
}

bool is_needless(std::string_view flag) { return is_among(flag, kNeedlessNames); }

bool accept_if_fixed(std::string_view flag, std::string_view given_as, const std::function<std::string()>& take_value) {
  const Fixed* fixed = row_for(flag, kFixed);
  if (fixed == nullptr) {
    return false;
  }
  if (fixed->values.empty()) {
    throw UnsupportedFlag(std::format("{} is not supported: {}", given_as, fixed->reason));
  }
  if (const std::string value = take_value(); fixed->values != kAnyValue && !is_among(value, fixed->values)) {
    throw UnsupportedFlag(std::format("{} {} is not supported: {}", given_as, value, fixed->reason));
  }
  return true;
}

bool is_expert_size(std::string_view flag) { return is_among(flag, kExpertSizeNames); }

void check_expert_size(const std::string& size, const std::optional<std::string>& ranks) {
  if (size != "1" && size != ranks) {
    throw UnsupportedFlag("--ep-size " + size +
                          " is not supported: experts are spread over all ranks, so it must equal --tp-size");
  }
}

bool is_among(std::string_view word, std::string_view list) {
  return !word.empty() && word.find(' ') == std::string_view::npos &&
         std::string(" ").append(list).append(" ").find(std::string(" ").append(word).append(" ")) != std::string::npos;
}

}  // namespace moebius
