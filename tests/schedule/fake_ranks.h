// Runs plans on fake pages. A token's KV is a hash of all the KV before it, read through the page tables, so a lost,
// stale or mixed-up page gives a wrong token, as do wrong logits processors. A plan that breaks a rule of
// layout/plans.h or a budget throws, and so do layers that read different KV, a step that reads what another request
// writes in it, and a request that reads KV of other weights than it began with. If the capacity has states, every
// layer has them too, and a segment must start from one that holds the hash of its own KV.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "layout/capacity.h"
#include "layout/plans.h"
#include "schedule/request.h"

namespace moebius {

inline constexpr int kFakeVocabulary = 64;
// A hash of the row and all before it, and the version of the weights.
inline constexpr int kFakeRoutedExpertsPerRow = 2;

using Logits = std::array<float, kFakeVocabulary>;

// What a request must get from the fake model, worked out with no pages, steps or ranks.
struct ExpectedReply {
  std::vector<OutputToken> prompt;
  std::vector<OutputToken> tokens;
  std::vector<ExpertId> row_hashes;
  Finish finish = Finish::kLength;
};
// The mask that a masked request is to be given for the reply's token at `index`.
TokenMask fake_mask(std::uint64_t seed, int index);
ExpectedReply expected_reply(const Request& request, int max_request_tokens);

class FakeRanks {
 public:
  FakeRanks(const Capacity& capacity, Layout layout);

  // A request comes to the slot with the next step, and finds the rows before `position` there.
  void admit_anew(int slot, int position) { slots_.at(slot) = {.cached = position, .weights = weights_}; }
  void take_back_row(int slot) { --slots_.at(slot).cached; }
  // Only in name: tokens stay the same.
  void update_weights() { ++weights_; }
  [[nodiscard]] ExpertId weights() const { return weights_; }

  // It leaves the plan as the device would have it: with real positions, and without the drafts that were rejected.
  StepResult run(StepPlan& plan);
  void run(const SwitchPlan& plan);

 private:
  struct Page {
    std::array<std::uint64_t, kPageTokens> kv{};
    ExpertId weights = 0;      // that its writer began with
    int last_step = -1;        // that used it
    bool was_written = false;  // in that step
  };
  struct State {
    std::uint64_t hash = 0;
    ExpertId weights = 0;
    bool is_filled = false;
  };
  struct Slot {
    int cached = 0;
    ExpertId weights = 0;
  };
  struct Layer {
    Layout layout = Layout::kTp;
    std::vector<std::vector<Page>> pools;    // [owner][page]; TP has one owner
    std::vector<std::vector<State>> states;  // likewise

    Page& page(int owner, int number) { return pools.at(layout == Layout::kTp ? 0 : owner).at(number); }
    State& state(int owner, int number) { return states.at(layout == Layout::kTp ? 0 : owner).at(number); }
  };
  using Table = std::vector<std::vector<int>>;  // [slot][index]

  [[nodiscard]] Layer empty_layer(Layout layout) const;
  Table& table(Layout layout) { return tables_[static_cast<int>(layout)]; }
  void assign(std::span<const PageAssignment> assignments);
  // Gives a decode its position and tokens. Drafts that are not taken become token 0.
  int place_drafts(StepPlan& plan, const Verification& verification) const;
  void check_budgets(const StepPlan& plan) const;
  void check_state_hazards(const StepPlan& plan) const;
  static void move_states(const SwitchPlan& plan, Layer& from, Layer& to);
  void write_states(const StepPlan& plan, std::span<const std::vector<std::uint64_t>> hashes);
  [[nodiscard]] Logits processed_logits(const StepPlan& plan, const LogitsRow& logits_row) const;
  Page& use_page(Layer& layer, const Segment& segment, int index);
  std::vector<std::uint64_t> forward(const Segment& segment, std::span<const TokenId> tokens);
  std::vector<std::uint64_t> forward(Layer& layer, const Segment& segment, std::span<const TokenId> tokens);

  Capacity capacity_;
  int tp_layers_;
  std::vector<Layer> layers_;
  std::array<Table, 2> tables_;       // [layout]
  std::vector<TokenId> last_tokens_;  // [slot]
  std::vector<int> next_positions_;   // [slot]
  std::vector<Slot> slots_;
  ExpertId weights_ = 0;
  int steps_ = 0;
};

}  // namespace moebius
