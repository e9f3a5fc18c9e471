#include "families/attention/simd/terms.h"

namespace poolgrad::attention::POOLGRAD_ISA {
namespace {

// Sets each vector of the panel to change(itself, the term's). That must keep it where the term is 0.
template <class Change>
POOLGRAD_INLINE void combine(const PanelTerm& term, Rows panel, Range keys, Change change) {
  if (!term.tops) return;
  for (int64_t key = keys.begin; key < keys.end; key += kL) {
    if (largest_lane(load(term.sizes + key)) == 0) continue;
    const int count = static_cast<int>(min(kL, keys.end - key));
    for (int64_t query = 0; query < kPanel; query += kL) {
      const Rows to = panel.from(key, query);
      Floats square[kL];
      if (count == kL && query + kL <= term.queries && term.key_step != 0 && term.cells.pitch != 0) {
        POOLGRAD_UNROLL
        for (int i = 0; i < kL; ++i) square[i] = load(term.cells[query + i] + key);
        transpose_vectors(square);
        POOLGRAD_UNROLL
        for (int i = 0; i < kL; ++i) store(to[i], change(load(to[i]), square[i]));
        continue;
      }
      for (int i = 0; i < kL; ++i) {
        const float* const row = term.cells[min(query + i, term.queries - 1)];
        square[i] = term.key_step == 0      ? splat(row[0])
                    : term.cells.pitch == 0 ? splat(row[key + min(i, count - 1)])
                                            : load_first(row + key, count);
      }
      if (term.cells.pitch != 0) transpose_vectors(square);
      for (int i = 0; i < count; ++i) store(to[i], change(load(to[i]), square[i]));
    }
  }
}

}  // namespace

bool PanelTerm::is_zero(Range keys) const {
  Floats most{};
  for (int64_t key = keys.begin; key < keys.end && tops; key += kL) most = larger(load(sizes + key), most);
  return largest_lane(most) == 0;
}

void PanelTerm::add_to(Rows panel, Range keys) const {
  combine(*this, panel, keys, [](Floats score, Floats term) POOLGRAD_INLINED { return score + term; });
}

void PanelTerm::overwrite(Rows panel, Range keys) const {
  combine(*this, panel, keys,
          [](Floats score, Floats fill) POOLGRAD_INLINED { return fill == 0.0F ? score : fill; });
}

void PanelTerm::clear(Rows panel, Range keys) const {
  combine(*this, panel, keys, [](Floats x, Floats fill) POOLGRAD_INLINED { return keep(fill == 0.0F, x); });
}

Outline::Outline(const Problem& problem, const Term& term, const float* cells, const Call& call,
                 const Tuning& tuning)
    : term_(term),
      cells_(cells),
      queries_(problem.queries),
      keys_(problem.keys),
      heads_(term.steps.head == 0 ? 1 : problem.heads),
      panels_(term.steps.time == 0 ? 1 : ceil_div(queries_, kPanel)),
      count_(cells ? (term.steps.batch == 0 ? 1 : problem.batch) * heads_ * panels_ : 0),
      rows_(count_, 2 * (keys_ + kL)) {
  if (!cells) return;
  const Split split(count_, term.count * kSize<float>, tuning);
  call.parallel(split.tasks, [&](int64_t task) {
    for (int64_t row = split.of(task).begin; row < split.of(task).end; ++row) sum_up(row);
  });
}

void Outline::sum_up(int64_t row) const {
  const int64_t time = row % panels_ * kPanel, pitch = term_.steps.time;
  const int64_t queries = pitch == 0 ? 1 : min(kPanel, queries_ - time);
  const float* const cells = cells_ + term_.steps.at(row / panels_ / heads_, row / panels_ % heads_, time);
  float *const tops = rows_[row], *const sizes = tops + keys_ + kL;
  for_each_vector({0, keys_}, [&](auto at) POOLGRAD_INLINED {
    Floats top = splat(kNoScore), bottom = splat(-kNoScore);
    for (int64_t query = 0; query < queries; ++query) {
      const float* const from = cells + query * pitch;
      const Floats cell = smaller(term_.key_step == 0 ? splat(from[0]) : at.load(from), splat(-kNoScore));
      top = larger(cell, top);
      bottom = smaller(cell, bottom);
    }
    at.store(tops, top);
    at.store(sizes, larger(top, -bottom));
  });
  store(tops + keys_, splat(kNoScore));
  store(sizes + keys_, Floats{});
}

PanelTerm Outline::at(Place place) const {
  if (!cells_) return {};
  const int64_t entry = term_.steps.batch == 0 ? 0 : place.entry;
  const float* const tops =
      rows_[(entry * heads_ + place.head % heads_) * panels_ + place.time / kPanel % panels_];
  return {{cells_ + term_.at(place), term_.steps.time},
          min(kPanel, queries_ - place.time),
          term_.key_step,
          tops,
          tops + keys_ + kL};
}

}  // namespace poolgrad::attention::POOLGRAD_ISA
