// What a back end promises with Dimensions::exact: a row's bits depend on its own request's tokens and the weights.
//
// They do not depend on the other rows, on whether the row is a decode or part of a chunk, on where chunks start, or on
// which other heads, channels, experts or features the rank has. Channels of zeros after the last change nothing. So
// every sum has one order, and none is cut between ranks:
//
// - TP divides a block's last projection by its rows, and not by its columns. A rank has Dimensions::hidden_slice of
//   them, and the same part of any bias. Its Branch is as wide, and Exchange::reduce_add_norm lays the ranks' side by
//   side. That projection takes all ranks' heads or channels, which the operation gets from its Join.
// - EP's combine brings each of a row's terms to its owner by itself. It takes extras, which are of the owner's rows.
//   A row has all of its experts_per_token terms, or else it is padding.
// - Whoever adds a Branch to the residual sums its terms in order and then its extras, and rounds that to BF16.
//
// No exchange overlaps with arithmetic, and activations are never FP8.
#pragma once

#include "device/exchange.h"

namespace moebius {

struct Join {
  Exchange* exchange = nullptr;
  ColumnCuts cuts{};
};

// What a block's last projection takes, given the rank's own heads or channels.
inline const Bf16* all_columns(const Join* join, const Bf16* own, int rows) {
  return join == nullptr ? own : join->exchange->join_columns(own, rows, join->cuts);
}

}  // namespace moebius
