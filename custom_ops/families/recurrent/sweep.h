// Takes some batch entries through all times. Entries never meet, so tasks need no barrier, and an entry's
// results do not depend on how the batch is cut.
//
// `Weights` holds R. Its multiply(gate, from, to, rows, pitch) takes rows that are `pitch` apart: forwards it
// writes their products with the gate's block of R transposed, and backwards it adds those with the block.
// It may write up to the next multiple of kPadding.
#pragma once

#include <cstring>

#include "families/recurrent/cells.h"

namespace poolgrad::recurrent {

constexpr int64_t kPadding = 32;

template <class Math, class Weights>
class Sweep {
 public:
  Sweep(const Problem& problem, const Call& call, const Weights& weights, const int64_t* lengths,
        Range entries)
      : p_(problem),
        call_(call),
        weights_(weights),
        lengths_(lengths),
        entries_(entries),
        gate_pitch_(round_up(p_.hidden, kPadding)),
        pitch_((2 + p_.gates) * gate_pitch_ + kPadding / 2),  // so that rows fall into different cache sets
        memory_(length(entries) * pitch_ * static_cast<int64_t>(sizeof(float))) {
    clear(memory_.as<float>(), length(entries) * pitch_);
  }

  void run() const { p_.is_gradient ? backward() : forward(); }

 private:
  using Step = Cells<Math>;

  void forward() const {
    take_states(In::kH, In::kC);
    const Work first = work_of(entries_.begin);
    for (int64_t step = 0; step < p_.time; ++step) {
      const int64_t time = p_.reverse ? p_.time - 1 - step : step, count = rows_up_to_last_live(time);
      for (int64_t gate = 0; gate < p_.gates - resets_early(); ++gate)
        weights_.multiply(gate, first.h, first.gate(gate), count, pitch_);
      if (resets_early()) {
        for (int64_t entry = entries_.begin; entry < entries_.end; ++entry) {
          if (time < length_of(entry)) Step::reset(p_, work_of(entry), forward_rows(time, entry));
        }
        weights_.multiply(2, first.c, first.gate(2), count, pitch_);
      }
      for (int64_t entry = entries_.begin; entry < entries_.end; ++entry) {
        const ForwardRows rows = forward_rows(time, entry);
        if (time < length_of(entry)) {
          apply_cell(work_of(entry), rows);
          continue;
        }
        clear(rows.y, p_.hidden);
        clear(rows.sums, p_.gates * p_.hidden);
        clear(rows.previous, p_.hidden);
        clear(rows.kept, p_.hidden);
      }
    }
    give_states(Out::kH, Out::kC);
  }

  void backward() const {
    take_states(GradIn::kH, GradIn::kC);
    const Work first = work_of(entries_.begin);
    for (int64_t step = 0; step < p_.time; ++step) {
      const int64_t time = p_.reverse ? step : p_.time - 1 - step, count = rows_up_to_last_live(time);
      for (int64_t entry = entries_.begin; entry < entries_.end; ++entry) step_back(time, entry);
      if (resets_early()) {
        weights_.multiply(2, first.gate(2), first.c, count, pitch_);
        for (int64_t entry = entries_.begin; entry < entries_.end; ++entry) {
          if (time < length_of(entry)) Step::reset(p_, work_of(entry), backward_rows(time, entry));
        }
      }
      for (int64_t gate = 0; gate < p_.gates - resets_early(); ++gate)
        weights_.multiply(gate, first.gate(gate), first.h, count, pitch_);
    }
    give_states(GradOut::kH, GradOut::kC);
  }

  void step_back(int64_t time, int64_t entry) const {
    const Work work = work_of(entry);
    const BackwardRows rows = backward_rows(time, entry);
    if (resets_early()) clear(work.c, p_.hidden);
    if (time >= length_of(entry)) {
      clear(work.gates, p_.gates * work.pitch);
      clear(rows.dx, p_.gates * p_.hidden);
      clear(rows.terms, 3 * p_.hidden);
      return;
    }
    if (p_.has_dy) {
      const float* const dy = call_.input<float>(GradIn::kDy) + (time * p_.batch + entry) * p_.hidden;
      Math::each(p_.hidden,
                 [&](auto at) POOLGRAD_INLINED { at.store(work.h, at.load(work.h) + at.load(dy)); });
    }
    apply_cell(work, rows);
  }

  template <class Rows>
  void apply_cell(const Work& work, const Rows& rows) const {
    if (p_.cell == Cell::Lstm) return Step::lstm(p_, work, rows);
    p_.cell == Cell::Gru ? Step::gru(p_, work, rows) : Step::rnn(p_, work, rows);
  }

  // An entry of length 0 keeps its zeros.
  void take_states(int h, int c) const {
    for (int64_t entry = entries_.begin; entry < entries_.end; ++entry) {
      if (length_of(entry) == 0) continue;
      if (p_.has_h) copy(call_.input<float>(h) + entry * p_.hidden, work_of(entry).h);
      if (p_.has_c) copy(call_.input<float>(c) + entry * p_.hidden, work_of(entry).c);
    }
  }

  void give_states(int h, int c) const {
    for (int64_t entry = entries_.begin; entry < entries_.end; ++entry) {
      copy(work_of(entry).h, call_.output<float>(h) + entry * p_.hidden);
      if (p_.cell == Cell::Lstm) copy(work_of(entry).c, call_.output<float>(c) + entry * p_.hidden);
    }
  }

  ForwardRows forward_rows(int64_t time, int64_t entry) const {
    const int64_t at = (time * p_.batch + entry) * p_.hidden;
    return {call_.input<float>(In::kX) + at * p_.gates,
            p_.has_v ? call_.input<float>(In::kV) : nullptr,
            call_.output<float>(Out::kY) + at,
            call_.output<float>(Out::kSums) + at * p_.gates,
            call_.output<float>(Out::kPrevious) + at,
            p_.cell == Cell::Rnn ? nullptr : call_.output<float>(Out::kKept) + at};
  }

  BackwardRows backward_rows(int64_t time, int64_t entry) const {
    const int64_t at = (time * p_.batch + entry) * p_.hidden;
    return {p_.has_v ? call_.input<float>(GradIn::kV) : nullptr,
            call_.input<float>(GradIn::kSums) + at * p_.gates,
            call_.input<float>(GradIn::kPrevious) + at,
            p_.cell == Cell::Rnn ? nullptr : call_.input<float>(GradIn::kKept) + at,
            call_.output<float>(GradOut::kDx) + at * p_.gates,
            p_.has_v ? call_.output<float>(GradOut::kTerms) + at * 3 : nullptr};
  }

  Work work_of(int64_t entry) const {
    float* const row = memory_.as<float>() + (entry - entries_.begin) * pitch_;
    return {row, row + gate_pitch_, row + 2 * gate_pitch_, gate_pitch_};
  }

  // A batch that is sorted by falling length thus costs no products for its padding.
  int64_t rows_up_to_last_live(int64_t time) const {
    int64_t end = entries_.end;
    while (end > entries_.begin && time >= length_of(end - 1)) --end;
    return end - entries_.begin;
  }

  int64_t length_of(int64_t entry) const { return lengths_ ? lengths_[entry] : p_.time; }
  bool resets_early() const { return p_.cell == Cell::Gru && !p_.has_v; }
  void copy(const float* from, float* to) const { std::memcpy(to, from, p_.hidden * sizeof(float)); }

  static void clear(float* row, int64_t count) {
    if (row) std::memset(row, 0, count * sizeof(float));
  }

  const Problem& p_;
  const Call& call_;
  const Weights& weights_;
  const int64_t* lengths_;
  Range entries_;
  int64_t gate_pitch_, pitch_;
  Scratch memory_;
};

}  // namespace poolgrad::recurrent
