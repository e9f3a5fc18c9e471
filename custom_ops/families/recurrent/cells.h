// What each cell does to one batch entry in one step, apart from the products with R.
//
// Math::each(count, body) calls body(at) for each number or vector of a row. A gate's part of a row is
// `hidden` long. The sums may lie where X does, and their gradient where they do, so each place is read
// before it is written.
#pragma once

#include "families/recurrent/curves.h"

namespace poolgrad::recurrent {

// An entry's rows in the task's own memory, where each gate's part is `pitch` long.
struct Work {
  POOLGRAD_INLINED float* gate(int64_t which) const { return gates + which * pitch; }

  float *h, *c;  // or their gradients; a GRU without V has the reset state in c
  float* gates;  // the products with R, or their gradients
  int64_t pitch;
};

struct ForwardRows {
  const float *x, *v;
  float *y, *sums, *previous, *kept;
};

struct BackwardRows {
  const float *v, *sums, *previous, *kept;
  float *dx, *terms;
};

template <class Math>
struct Cells {
  static void rnn(const Problem& p, const Work& work, const ForwardRows& rows) {
    Math::each(p.hidden, [&](auto at) POOLGRAD_INLINED {
      const auto sum = at.load(rows.x) + at.load(work.gates);
      at.store(rows.sums, sum);
      finish(at, work, rows, point_on<Math>(p.f, sum).value);
    });
  }

  static void rnn(const Problem& p, const Work& work, const BackwardRows& rows) {
    Math::each(p.hidden, [&](auto at) POOLGRAD_INLINED {
      pass(at, p, work, rows, 0, at.load(work.h) * point_on<Math>(p.f, at.load(rows.sums)).slope);
      at.store(work.h, Number{});
    });
  }

  // The gates are input, output, forget and candidate; V has a part for each of the first three.
  static void lstm(const Problem& p, const Work& work, const ForwardRows& rows) {
    Math::each(p.hidden, [&](auto at) POOLGRAD_INLINED {
      const auto c = at.load(work.c);
      const auto sum_of = [&](int64_t gate, Number seen) POOLGRAD_INLINED {
        Number sum = at.load(rows.x + gate * p.hidden) + at.load(work.gate(gate));
        if (gate < 3 && rows.v) sum += at.load(rows.v + gate * p.hidden) * seen;
        at.store(rows.sums + gate * p.hidden, sum);
        return sum;
      };
      const auto admit = point_on<Math>(p.f, sum_of(0, c)).value, forget_sum = sum_of(2, c);
      const auto forget = p.input_forget ? 1.0F - admit : point_on<Math>(p.f, forget_sum).value;
      const auto next_c = forget * c + admit * point_on<Math>(p.g, sum_of(3, c)).value;
      at.store(rows.kept, c);
      at.store(work.c, next_c);
      finish(at, work, rows,
             point_on<Math>(p.f, sum_of(1, next_c)).value * point_on<Math>(p.h, next_c).value);
    });
  }

  static void lstm(const Problem& p, const Work& work, const BackwardRows& rows) {
    Math::each(p.hidden, [&](auto at) POOLGRAD_INLINED {
      const auto part = [&](const float* row, int64_t gate)
                            POOLGRAD_INLINED { return at.load(row + gate * p.hidden); };
      const auto c = at.load(rows.kept), dh = at.load(work.h);
      const Point<Math> admit = point_on<Math>(p.f, part(rows.sums, 0)),
                        emit = point_on<Math>(p.f, part(rows.sums, 1));
      const Point<Math> candidate = point_on<Math>(p.g, part(rows.sums, 3));
      const Point<Math> forget =
          p.input_forget ? Point<Math>{1.0F - admit.value, {}} : point_on<Math>(p.f, part(rows.sums, 2));
      const auto next_c = forget.value * c + admit.value * candidate.value;
      const Point<Math> squashed = point_on<Math>(p.h, next_c);

      const auto d_emit = dh * squashed.value * emit.slope;
      auto dc = at.load(work.c) + dh * emit.value * squashed.slope;
      if (rows.v) dc += d_emit * part(rows.v, 1);
      const auto d_admit = dc * (p.input_forget ? candidate.value - c : candidate.value) * admit.slope;
      const auto d_forget = dc * c * forget.slope;
      pass(at, p, work, rows, 0, d_admit);
      pass(at, p, work, rows, 1, d_emit);
      pass(at, p, work, rows, 2, d_forget);
      pass(at, p, work, rows, 3, dc * admit.value * candidate.slope);
      dc *= forget.value;
      if (rows.v) {
        dc += d_admit * part(rows.v, 0) + d_forget * part(rows.v, 2);
        at.store(rows.terms, d_admit * c);
        at.store(rows.terms + p.hidden, d_emit * next_c);
        at.store(rows.terms + 2 * p.hidden, d_forget * c);
      }
      at.store(work.c, dc);
      at.store(work.h, Number{});
    });
  }

  // Without V, the reset gate scales the state before its product for the candidate.
  static void reset(const Problem& p, const Work& work, const ForwardRows& rows) {
    Math::each(p.hidden, [&](auto at) POOLGRAD_INLINED {
      const auto sum = at.load(rows.x + p.hidden) + at.load(work.gate(1));
      const auto kept = point_on<Math>(p.f, sum).value * at.load(work.h);
      at.store(rows.sums + p.hidden, sum);
      at.store(rows.kept, kept);
      at.store(work.c, kept);
    });
  }

  static void reset(const Problem& p, const Work& work, const BackwardRows& rows) {
    Math::each(p.hidden, [&](auto at) POOLGRAD_INLINED {
      const Point<Math> gate = point_on<Math>(p.f, at.load(rows.sums + p.hidden));
      const auto d_kept = at.load(work.c);
      pass(at, p, work, rows, 1, d_kept * at.load(rows.previous) * gate.slope);
      at.store(work.h, at.load(work.h) + d_kept * gate.value);
    });
  }

  // The gates are update, reset and candidate.
  static void gru(const Problem& p, const Work& work, const ForwardRows& rows) {
    Math::each(p.hidden, [&](auto at) POOLGRAD_INLINED {
      const auto product = [&](int64_t gate) POOLGRAD_INLINED {
        return rows.v ? at.load(work.gate(gate)) + at.load(rows.v + gate * p.hidden)
                      : at.load(work.gate(gate));
      };
      const auto sum_of = [&](int64_t gate, Number addend) POOLGRAD_INLINED {
        const Number sum = at.load(rows.x + gate * p.hidden) + addend;
        at.store(rows.sums + gate * p.hidden, sum);
        return sum;
      };
      Number scaled = product(2);
      if (rows.v) {
        at.store(rows.kept, scaled);
        scaled *= point_on<Math>(p.f, sum_of(1, product(1))).value;
      }
      const auto update = point_on<Math>(p.f, sum_of(0, product(0))).value;
      const auto candidate = point_on<Math>(p.g, sum_of(2, scaled)).value;
      finish(at, work, rows, (1.0F - update) * candidate + update * at.load(work.h));
    });
  }

  static void gru(const Problem& p, const Work& work, const BackwardRows& rows) {
    Math::each(p.hidden, [&](auto at) POOLGRAD_INLINED {
      const Point<Math> update = point_on<Math>(p.f, at.load(rows.sums));
      const Point<Math> candidate = point_on<Math>(p.g, at.load(rows.sums + 2 * p.hidden));
      const auto dh = at.load(work.h), d_candidate = dh * (1.0F - update.value) * candidate.slope;
      pass(at, p, work, rows, 0, dh * (at.load(rows.previous) - candidate.value) * update.slope);
      pass(at, p, work, rows, 2, d_candidate);
      at.store(work.h, dh * update.value);
      if (!rows.v) return;
      const Point<Math> gate = point_on<Math>(p.f, at.load(rows.sums + p.hidden));
      pass(at, p, work, rows, 1, d_candidate * at.load(rows.kept) * gate.slope);
      at.store(work.gate(2), d_candidate * gate.value);
      for (int64_t part = 0; part < 3; ++part)
        at.store(rows.terms + part * p.hidden, at.load(work.gate(part)));
    });
  }

 private:
  using Number = typename Math::Number;

  template <class At>
  POOLGRAD_INLINE static void finish(At at, const Work& work, const ForwardRows& rows, Number h) {
    at.store(rows.previous, at.load(work.h));
    at.store(rows.y, h);
    at.store(work.h, h);
  }

  // A sum's gradient goes to X and to the product with R.
  template <class At>
  POOLGRAD_INLINE static void pass(At at, const Problem& p, const Work& work, const BackwardRows& rows,
                                   int64_t gate, Number gradient) {
    at.store(rows.dx + gate * p.hidden, gradient);
    at.store(work.gate(gate), gradient);
  }
};

}  // namespace poolgrad::recurrent
