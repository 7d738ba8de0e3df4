#include "schedule/prefills.h"

#include <algorithm>
#include <utility>

namespace moebius {

Prefills::Prefills(StepBuilder& step, PageTables& tables) : step_(step), tables_(tables) {
  for (int owner = 0; owner < kMaxRanks; ++owner) {
    tokens_after_decodes_[owner] = step.tokens_left(owner);
  }
}

bool Prefills::is_full(int passed_over) const {
  return step_.is_full() && std::ranges::none_of(lenders_, [&](const Lender& lender) {
           return passed_over < lender.sequence->lendable_rows;
         });
}

void Prefills::begin(Sequence& sequence) {
  const int rows = sequence.ready_rows() - sequence.cached;
  sequence.lendable_rows = rows / kRowsPerLoan;
  sequence.lent_rows = 0;
  if (const auto loan = rows > step_.tokens_left(sequence.owner) ? loan_for(sequence, sequence.owner, sequence.cached)
                                                                 : std::nullopt) {
    Lender& lender = lenders_[loan->lender];
    lender.rows -= loan->rows;
    lender.sequence->lendable_rows -= loan->cost;
    lender.sequence->lent_rows += loan->cost;
    step_.set_aside(lender.sequence->owner, -loan->rows);
  }
  go_on(sequence);
}

void Prefills::go_on(Sequence& sequence) {
  const int rows = step_.rows_that_fit(sequence);
  if (rows <= 0) {
    return;
  }
  const bool ends = sequence.cached + rows == sequence.ready_rows();
  // A last chunk lends only if it leaves too few tokens for a borrower, and is not itself the result of loans.
  const bool is_in_the_way =
      !ends || (rows > sequence.lent_rows && 2 * (step_.tokens_left(sequence.owner) - rows) < sequence.lendable_rows);
  // A chunk needs nothing but its tokens, up to its first row with logits, so it can be added last.
  if (is_in_the_way && sequence.cached + rows - (ends ? 1 : 0) <= sequence.scored && sequence.lendable_rows > 0) {
    step_.set_aside(sequence.owner, rows);
    lenders_.push_back({&sequence, rows});
    return;
  }
  add(sequence, rows);
  if (ends) {
    settle(sequence, rows);
  }
}

// If it needs this step only because of what it has lent, those behind it may not make the step long.
void Prefills::settle(Sequence& sequence, int last_rows) {
  if (last_rows <= std::exchange(sequence.lent_rows, 0)) {
    step_.limit_tokens(sequence.lendable_rows);
  }
}

void Prefills::finish() {
  for (const auto [sequence, rows] : lenders_) {
    step_.set_aside(sequence->owner, -rows);
    add(*sequence, std::min(rows, step_.rows_that_fit(*sequence)));
  }
}

// The borrower's decodes will take tokens from the lender's later steps too, so they are paid for now.
std::optional<Prefills::Loan> Prefills::loan_for(const Sequence& sequence, int owner, int position) const {
  const int rows = sequence.ready_rows() - position;
  const int lacking = std::max(0, rows - step_.tokens_left(owner));
  for (std::size_t index = lenders_.size(); index-- > 0;) {
    const Sequence& lender = *lenders_[index].sequence;
    const int steps_left =
        (lender.ready_rows() - lender.cached + lender.lendable_rows) / tokens_after_decodes_[lender.owner];
    const int cost = rows + std::min(steps_left, sequence.total_rows - sequence.ready_rows());
    if (2 * rows <= lender.lendable_rows + lender.lent_rows && cost <= lender.lendable_rows &&
        lacking < lenders_[index].rows && sequence.priority <= lender.priority &&
        (lender.owner == owner || rows <= step_.ep_tokens_left(owner)) &&
        step_.rows_allowed(sequence, owner, position) == rows) {
      return Loan{.lender = index, .rows = lacking, .cost = cost};
    }
  }
  return std::nullopt;
}

void Prefills::add(Sequence& sequence, int rows) {
  tables_.tell(sequence.slot, step_.plan.pages);
  step_.add(sequence, rows);
}

}  // namespace moebius
