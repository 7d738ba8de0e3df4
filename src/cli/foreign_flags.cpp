// docs/flags.md lists these tables.
#include "cli/foreign_flags.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <optional>
#include <string_view>

namespace moebius {
namespace {

// In the tables, a string of names or values has a space between each and the next.
struct Synonym {
  std::string_view names;
  std::string_view ours;
};

constexpr auto kSynonyms = std::to_array<Synonym>({
    {"--tensor-parallel-size -tp --tp-size --tp", "--ranks"},
    {"--context-length", "--max-model-len"},
    {"--mem-fraction-static", "--gpu-memory-utilization"},
    {"--max-running-requests", "--max-num-seqs"},
    {"--chunked-prefill-size", "--max-num-batched-tokens"},
    {"--max-total-tokens", "--kv-cache-tokens"},
    {"--json-model-override-args", "--hf-overrides"},
    {"--disable-radix-cache", "--no-enable-prefix-caching"},
    {"--disable-cuda-graph", "--enforce-eager"},
    {"--no-enable-log-requests --disable-uvicorn-access-log", "--disable-log-requests"},
});

constexpr std::string_view kModelNames = "--model --model-path";

constexpr std::string_view kKeyNames = "--api-key --admin-api-key";

// These take no value, and ask for or allow what happens anyway.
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
    {"--dtype", "auto bfloat16", "weights and activations are BF16"},
    {"--kv-cache-dtype", "auto bfloat16 bf16", "the KV cache is BF16"},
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
    {"--quantization -q", "", "checkpoints must be BF16, FP16 or FP32"},
    {"--enable-lora --lora-modules --lora-paths", "", "merge the adapter into the checkpoint"},
    {"--speculative-config --speculative-algorithm", "", "there is no speculative decoding"},
    {"--tokenizer --tokenizer-path", "", "the tokenizer is the model's tokenizer.json"},
    {"--seed --random-seed", "", "send `seed` in each request"},
    {"--ssl-keyfile --ssl-certfile", "", "put a proxy in front for TLS"},
    {"--allowed-origins", "", "pages of other origins are not served; put a proxy in front for CORS"},
});

// SGLang's, which is needless if it is 1 or the number of ranks.
constexpr std::string_view kExpertSizeNames = "--expert-parallel-size --ep-size --ep";

bool is_among(std::string_view word, std::string_view list) {
  return !word.empty() && word.find(' ') == std::string_view::npos &&
         std::string(" ").append(list).append(" ").find(std::string(" ").append(word).append(" ")) != std::string::npos;
}

template <typename Table>
const Table::value_type* row_for(std::string_view name, const Table& table) {
  const auto row = std::ranges::find_if(table, [name](const auto& entry) { return is_among(name, entry.names); });
  return row == table.end() ? nullptr : &*row;
}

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

void check_fixed(Flag& flag, const Fixed& fixed) {
  if (fixed.values.empty()) {
    throw UnsupportedFlag(flag.name() + " is not supported: " + std::string(fixed.reason));
  }
  const std::string value = flag.take_value();
  if (fixed.values != kAnyValue && !is_among(value, fixed.values)) {
    throw UnsupportedFlag(flag.name() + " " + value + " is not supported: " + std::string(fixed.reason));
  }
}

}  // namespace

TranslatedLine::TranslatedLine(std::span<const char* const> given) {
  // Only this command stands in for the other engines; the rest may have a --seed of their own.
  const bool serves = !given.empty() && std::string_view(given.front()) == "serve";
  std::optional<std::string> ranks;
  std::string expert_size = "1";
  while (!given.empty() && std::string_view(given.front()) != "--") {
    Flag flag(given);
    const Synonym* synonym = row_for(flag.name(), kSynonyms);
    const std::string ours(synonym == nullptr ? flag.name() : synonym->ours);
    if (is_among(ours, kModelNames)) {
      words_.push_back(flag.take_value());
    } else if (!serves) {
      words_.push_back(flag.respelt(ours));
    } else if (is_among(ours, kExpertSizeNames)) {
      expert_size = flag.take_value();
    } else if (ours == "--max-model-len" && is_among(flag.peek_value().value_or(""), "auto -1")) {
      flag.take_value();  // vLLM's way to ask for the longest that fits, which is the default here
    } else if (is_among(ours, kKeyNames)) {
      words_.push_back(ours + "=" + flag.take_key());
    } else if (ours == "--log-level") {
      std::string level = flag.take_value();
      std::ranges::transform(level, level.begin(), [](unsigned char letter) { return std::tolower(letter); });
      words_.insert(words_.end(), {ours, level});
    } else if (const Fixed* fixed = row_for(ours, kFixed)) {
      check_fixed(flag, *fixed);
    } else if (!is_among(ours, kNeedlessNames) || flag.has_attached_value()) {
      ranks = ours == "--ranks" ? flag.peek_value() : ranks;
      words_.push_back(flag.respelt(ours));
    }
    if (synonym != nullptr) {
      renamings_.push_back({flag.name(), ours});
    }
  }
  words_.insert(words_.end(), given.begin(), given.end());
  if (expert_size != "1" && expert_size != ranks) {
    throw UnsupportedFlag("--ep-size " + expert_size +
                          " is not supported: experts are spread over all ranks, so it must equal --tp-size");
  }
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
