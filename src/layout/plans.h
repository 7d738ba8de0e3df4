// What the scheduler asks of the ranks, and what comes back. Every rank gets the same plan and takes its own part.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/drafts.h"
#include "base/logits_processors.h"
#include "base/numbers.h"
#include "base/sampling.h"
#include "base/token_lists.h"
#include "layout/layout.h"

namespace moebius {

// In a slot's page table in `layout`, `count` entries from `index` on are now as many pages from `page` on. In EP,
// pages are numbered within the owner's pool. Every rank keeps both tables whole. A plan assigns no entry twice.
// Several slots may have a page that is full.
struct PageAssignment {
  std::int32_t slot = 0;
  std::int32_t index = 0;
  std::int32_t page = 0;
  Layout layout = Layout::kTp;
  std::int32_t count = 1;
};

inline constexpr std::int32_t kNoState = -1;

// A state's number in each layout that has layers in the step: under EP, within the owner's pool.
struct StatePlace {
  std::int32_t tp = kNoState;
  std::int32_t ep = kNoState;

  [[nodiscard]] std::int32_t in(Layout layout) const { return layout == Layout::kTp ? tp : ep; }
  bool operator==(const StatePlace&) const = default;
};

// Consecutive tokens of one request. A step has at most one segment for a slot.
struct Segment {
  // In place of first_token, for a decode: the token last sampled for this slot.
  static constexpr std::int32_t kLastSampled = -1;

  std::int32_t slot = 0;
  std::int32_t owner = 0;
  std::int32_t position = 0;  // of the first token; all before it are in the cache
  std::int32_t length = 1;
  std::int32_t first_token = kLastSampled;  // an index into StepPlan::tokens

  // If the model has states: the one that it starts from, unless its position is 0, and the one that it leaves. They
  // may be the same. Other segments may read a state only if none writes it.
  StatePlace read_state;
  StatePlace written_state;

  // How many of its rows are drafts: none, or all but the first. It then has a Verification, and keeps to one state.
  std::int32_t drafts = 0;
  TokenId next_token = kLastSampled;  // after its last row, for a draft layer

  [[nodiscard]] bool decodes() const { return length == drafts + 1; }
};

// For a decode that has drafts, or whose position the host does not know. Each of its rows is sampled.
struct Verification {
  std::int32_t segment = 0;
  std::int32_t logits_row = 0;
  std::int32_t draft_logits_row = 0;  // the first draft's, which the others' follow
  // If so, it starts where the slot's last one ended. Segment::position supposes that no draft was rejected.
  bool follows_drafts = false;
  Guess guess;
};

// A further state that a segment leaves: that after one of its rows, which ends a page and is not its last.
struct StateSnapshot {
  std::int32_t segment = 0;
  std::int32_t offset = 0;
  StatePlace state;
};

// A row whose logits are wanted: to sample the slot's next token, or to give the logprob of a known one.
struct LogitsRow {
  std::int32_t segment = 0;
  std::int32_t offset = 0;  // within the segment
  std::optional<TokenId> given;
  Sampling sampling;
  LogitsProcessors processors;  // within StepPlan::processor_words
};

// A logits row's ListWishes. If its logprobs are processed, its likeliest tokens are then listed in the same way.
struct Listing {
  std::int32_t row = 0;
  std::int32_t first_named = 0;  // an index into StepPlan::named_tokens
  std::int32_t named = 0;
  bool filtered = false;
  KeptTokens kept = KeptTokens::kNone;
};

struct StepPlan {
  int tp_layers = 0;
  std::vector<PageAssignment> pages;  // applied before the step
  std::vector<Segment> segments;      // in any order; not empty
  std::vector<TokenId> tokens;
  std::vector<Verification> verifications;
  std::vector<LogitsRow> logits_rows;
  std::vector<std::uint32_t> processor_words;
  // If not 0, the step is open: so many processor words are still to come, and it stops before sampling until they do.
  int late_words = 0;
  std::vector<StateSnapshot> snapshots;
  std::vector<Listing> listings;  // in the order of their rows
  std::vector<TokenId> named_tokens;
};

// What closes an open step.
struct LateMasks {
  std::vector<std::uint32_t> processor_words;  // of all its logits rows
  std::vector<std::int32_t> unmasked_rows;     // in order; these have room for a mask, and do without
};

using ExpertId = std::uint16_t;

struct StepResult {
  std::vector<TokenLogprob> chosen;     // one for each logits row
  std::vector<TopTokens> top;           // likewise, or empty if no row asks for top logprobs
  std::vector<Acceptance> acceptances;  // one for each verification
  double device_seconds = 0.0;          // of the busiest rank
  double launch_seconds = 0.0;          // that the host took to queue it on all of this process's ranks
  double experts_used = 0.0;            // that had tokens, summed over the layers
  std::vector<ExpertId>
      routed_experts;  // Capacity::routed_experts_per_row for each row, segment by segment as in the plan
  // For each logits row, null unless it names tokens or asks for those kept; or empty if the plan has no listings.
  std::vector<std::shared_ptr<const TokenLists>> lists;
};

// The same tokens' KV under the two layouts. A plan has a page of EP's in one pair at most, and likewise one of TP's
// if it goes to TP.
struct PagePair {
  std::int32_t tp_page = 0;
  std::int32_t owner = 0;
  std::int32_t ep_page = 0;
};

// Moves the layers between the two boundaries to the other layout: their experts, and their KV in `moves`. A paused
// switch is one of these, and a rolling switch several.
struct SwitchPlan {
  int from_tp_layers = 0;
  int to_tp_layers = 0;
  std::vector<PageAssignment> pages;
  std::vector<PagePair> moves;
  std::vector<PagePair> state_moves;  // of states, by the same rules

  [[nodiscard]] Layout target() const { return to_tp_layers > from_tp_layers ? Layout::kTp : Layout::kEp; }
};

// Bytes are summed over the ranks, and times are the slowest rank's.
struct SwitchCost {
  std::uint64_t weight_bytes = 0;
  std::uint64_t kv_bytes = 0;
  double tables_seconds = 0.0;  // on the host, turning the plan into page tables and lists of copies
  double weights_seconds = 0.0;
  double kv_seconds = 0.0;

  [[nodiscard]] double moving_seconds() const { return weights_seconds + kv_seconds; }
  // Another rank's part in the same move.
  void add_beside(const SwitchCost& other) {
    weight_bytes += other.weight_bytes;
    kv_bytes += other.kv_bytes;
    tables_seconds = std::max(tables_seconds, other.tables_seconds);
    weights_seconds = std::max(weights_seconds, other.weights_seconds);
    kv_seconds = std::max(kv_seconds, other.kv_seconds);
  }
  // One move after another.
  SwitchCost& operator+=(const SwitchCost& next) {
    weight_bytes += next.weight_bytes;
    kv_bytes += next.kv_bytes;
    tables_seconds += next.tables_seconds;
    weights_seconds += next.weights_seconds;
    kv_seconds += next.kv_seconds;
    return *this;
  }
};

}  // namespace moebius
