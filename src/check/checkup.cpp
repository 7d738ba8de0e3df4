#include "check/checkup.h"

#include <array>
#include <cmath>
#include <format>
#include <utility>

#include "base/clock.h"
#include "base/error.h"
#include "bench/exchange_timing.h"
#include "bench/lockstep.h"
#include "bench/statistics.h"
#include "check/link_findings.h"

namespace moebius {
namespace {

// Qwen3-30B-A3B's width, so that the kernels are those of real serving.
constexpr std::string_view kGpuConfig = R"({"model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 2048,
    "vocab_size": 32000, "max_position_embeddings": 1024, "num_attention_heads": 32, "num_key_value_heads": 4,
    "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": true})";
constexpr std::string_view kCpuConfig = R"({"model_type": "qwen3_moe", "num_hidden_layers": 3, "hidden_size": 128,
    "vocab_size": 500, "max_position_embeddings": 1024, "num_attention_heads": 8, "num_key_value_heads": 2,
    "head_dim": 64, "num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "norm_topk_prob": true})";

constexpr int kReplyTokens = 48;
constexpr int kTokensPerSwitch = 8;
constexpr std::array kTimedTokens{8, 128, 2048};
// For the median error of a reply's logprobs, which a flipped expert does not move. One wrong page of KV exceeds it.
constexpr double kTolerance = 0.03;

using Replies = std::vector<std::vector<TokenLogprob>>;

class Checkup {
 public:
  Checkup(const BackendMaker& make_backend, const std::function<void(const Finding&)>& tell)
      : make_backend_(make_backend), tell_(tell) {}

  bool run(double stress_seconds) {
    try {
      std::unique_ptr<Backend> backend = examine_hardware();
      const int ranks = backend->ranks();
      std::vector<std::pair<std::string, Replies>> runs = exercise(std::move(backend), stress_seconds);
      compare_with_one_rank(runs, ranks);
      if (ranks > 1) {
        time_each_exchange();
      }
    } catch (const Error& error) {
      find(false, error.what());
    }
    return all_good_;
  }

 private:
  void find(bool good, std::string detail) {
    all_good_ = all_good_ && good;
    tell_({subject_, good, std::move(detail)});
  }

  std::unique_ptr<Backend> examine_hardware() {
    subject_ = "ranks";
    std::unique_ptr<Backend> backend = make_backend_(0);
    find(true, backend->description());
    subject_ = "warning";
    for (std::string& warning : backend->warnings()) {
      find(true, std::move(warning));
    }

    subject_ = "timing each pair of ranks";
    for (Finding& finding : survey_processes(*backend)) {
      subject_ = std::move(finding.subject);
      find(finding.good, std::move(finding.detail));
    }

    subject_ = "bandwidth";
    const Ceilings ceilings = backend->measure_ceilings();
    find(true, std::format("together they read {:.0f} GB/s, copy {:.0f} GB/s and multiply at {:.1f} TFLOP/s",
                           ceilings.read_bytes_per_second / 1e9, ceilings.copy_bytes_per_second / 1e9,
                           ceilings.flops_per_second / 1e12));

    const bool on_cpu = backend->uses_host_memory();
    model_ = parse_model_spec(on_cpu ? kCpuConfig : kGpuConfig);
    // Of many lengths, so that exchanges of every size run as the prompts are prefilled and the replies end.
    for (int i = 0; i < (on_cpu ? 3 : 200); ++i) {
      requests_.push_back(random_request(model_, i, 1 + (i * 17 % 100), kReplyTokens - (i * 7 % 24)));
    }
    return backend;
  }

  [[nodiscard]] EngineOptions options() const {
    const auto slots = static_cast<int>(requests_.size());
    return {.runtime = {.deployment = {.max_num_seqs = slots, .kv_cache_tokens = (512 * slots) + (8 * 1024)}},
            .balance_experts = false,  // a new placement changes EP's sums, which the repeats would take for a fault
            .pinned = true,
            .policy = {.high = 1}};  // a threshold that is given needs no calibration
  }

  std::vector<std::pair<std::string, Replies>> exercise(std::unique_ptr<Backend> backend, double stress_seconds) {
    subject_ = "starting the engine";
    Engine engine(std::move(backend), model_, options());
    std::vector<std::pair<std::string, Replies>> runs;
    for (const Layout layout : {Layout::kTp, Layout::kEp}) {
      const std::string exchanges = engine.capacity().ranks == 1
                                        ? std::format("{} on one rank, with no exchange", name(layout))
                                    : layout == Layout::kTp ? "all-reduce (tp)"
                                                            : "dispatch and combine (ep)";
      subject_ = exchanges + ", repeated";
      runs.emplace_back(exchanges, repeat(engine, layout, stress_seconds / 2));
    }

    subject_ = "switches";
    const std::uint64_t switches_before = engine.status().switches;
    runs.emplace_back("replies that lived through switches", generate(engine, Layout::kTp, /*switching=*/true));
    const bool intact = generate(engine, Layout::kTp) == runs.front().second;
    const EngineStatus status = engine.status();
    if (status.switches < switches_before + 3) {
      throw Error("they were refused");
    }
    const SwitchCost cost = status.last_switch.value().cost;
    const double bytes = static_cast<double>(cost.weight_bytes) / engine.capacity().ranks;
    find(intact, std::format("after {} of them tp gives {}; a rank sends its experts at {:.1f} GB/s", status.switches,
                             intact ? "the same bits as before" : "other results than before",
                             bytes == 0.0 ? 0.0 : bytes / cost.weights_seconds / 1e9));
    return runs;
  }

  // Sums run in a fixed order, so a difference between two runs is a race or a fault of the hardware.
  Replies repeat(Engine& engine, Layout layout, double seconds) {
    const double deadline = now_seconds() + seconds;
    const std::uint64_t steps = engine.status().steps;
    Replies first = generate(engine, layout);
    int repeats = 0;
    int differing = 0;
    for (; repeats == 0 || now_seconds() < deadline; ++repeats) {
      differing += generate(engine, layout) == first ? 0 : 1;
    }
    find(differing == 0, std::format("{} of {} repeats differ from the first run, in {} steps", differing, repeats,
                                     engine.status().steps - steps));
    return first;
  }

  Replies generate(Engine& engine, Layout layout, bool switching = false) const {
    Replies replies(requests_.size());
    run_together(engine, layout, requests_, [&](int i, const Output& output) {
      if (output.token) {
        replies[i].push_back({output.token->token, output.token->logprob});
      }
      if (switching && i == 0 && !output.finish && replies[0].size() % kTokensPerSwitch == 1) {
        layout = other(layout);
        engine.set_layout(layout, [](const std::optional<std::string>& /*refusal*/) {});
      }
      return false;
    });
    return replies;
  }

  void compare_with_one_rank(const std::vector<std::pair<std::string, Replies>>& runs, int ranks) {
    subject_ = "one rank alone";
    Engine alone(make_backend_(1), model_, options());
    for (const auto& [subject, replies] : runs) {
      compare(alone, subject, replies, ranks);
    }
  }

  void compare(Engine& alone, const std::string& subject, const Replies& replies, int ranks) {
    std::vector<Request> wholes;
    for (std::size_t i = 0; i < replies.size(); ++i) {
      Request& whole =
          wholes.emplace_back(Request{.prompt = requests_[i].prompt, .max_tokens = 0, .prompt_logprobs = true});
      std::ranges::transform(replies[i], std::back_inserter(whole.prompt), &TokenLogprob::token);
    }
    double worst = 0.0;
    run_together(alone, Layout::kTp, std::move(wholes), [&](int i, const Output& output) {
      std::vector<double> errors;
      for (std::size_t place = 0; output.finish == Finish::kLength && place < replies[i].size(); ++place) {
        const double error =
            std::abs(replies[i][place].logprob - output.prompt[requests_[i].prompt.size() - 1 + place].logprob);
        errors.push_back(std::isnan(error) ? HUGE_VAL : error);
      }
      worst = std::max(worst, quantile(errors, 0.5));
      return false;
    });
    subject_ = subject;
    find(worst <= kTolerance,
         std::format(
             "logprobs on {} ranks differ from those on one by a median of {:.4f} in the worst reply; {} is allowed",
             ranks, worst, kTolerance));
  }

  void time_each_exchange() {
    subject_ = "timing the exchanges";
    const std::vector<ExchangeTiming> timings = time_exchanges(*make_backend_(0), model_, kTimedTokens);
    for (const auto& [subject, seconds] : {std::pair{"all-reduce (tp), timed", &ExchangeTiming::all_reduce_seconds},
                                           {"dispatch and combine (ep), timed", &ExchangeTiming::all_to_all_seconds}}) {
      std::string detail = std::format("at a hidden size of {}", model_.hidden);
      for (const ExchangeTiming& timing : timings) {
        detail += std::format(", {} tokens take {:.1f} us", timing.tokens, timing.*seconds * 1e6);
      }
      subject_ = subject;
      find(true, std::move(detail));
    }
  }

  const BackendMaker& make_backend_;
  const std::function<void(const Finding&)>& tell_;
  ModelSpec model_;
  std::vector<Request> requests_;
  std::string subject_;
  bool all_good_ = true;
};

}  // namespace

bool check_machine(const BackendMaker& make_backend, double stress_seconds,
                   const std::function<void(const Finding&)>& tell) {
  return Checkup(make_backend, tell).run(stress_seconds);
}

}  // namespace moebius
