// TypedProduct by each of the product's loops: on B as it is stored, and on B that packing has widened.
#include "gemm/simd/indirect.h"
#include "gemm/simd/packing.h"
#include "gemm/simd/strided.h"
#include "problem.h"

namespace poolgrad::typed_product::POOLGRAD_ISA {
namespace {

using namespace gemm::POOLGRAD_ISA;

template <class A, class B, class C>
struct Operands {
  const A* a;
  const B* b;
  const C* addend;
  C* c;
};

// The plan that calls run(operands).
template <class Run>
Plan* typed_plan(const Problem& p, Run run) {
  return plan_of([=](const Call& call) {
    with_types(p.typing, [&](auto a, auto b, auto c) {
      using A = decltype(a);
      using B = decltype(b);
      using C = decltype(c);
      run(Operands<A, B, C>{call.input<A>(0), call.input<B>(1), call.input<C>(2), call.output<C>(0)});
    });
    return true;
  });
}

// 0, step, 2 * step, ...
struct Multiples : Table<int64_t> {
  Multiples(int64_t count, int64_t step) {
    for (int64_t i = 0; i < count; ++i) push(i * step);
  }
};

template <class B>
void copy_panel(const Problem& p, const B* b, int64_t first, int64_t count, gemm::View<B> to) {
  for (int64_t k = 0; k < p.depth; ++k) {
    for (int64_t j = 0; j < to.pitch; ++j)
      to[k][j] = j >= count ? B{} : b[p.b_transposed ? (first + j) * p.depth + k : k * p.columns + first + j];
  }
}

// An odd depth goes by the routines that convolution uses, and an even one by attention's.
template <class B>
void pack_panel(const Problem& p, const B* b, int64_t first, int64_t count, gemm::View<float> to) {
  if (p.depth % 2 == 0 && p.b_transposed) {
    transpose<B>({b + first * p.depth, p.depth}, count, p.depth, 1, to, kPanel);
  } else if (p.depth % 2 == 0) {
    for (int64_t k = 0; k < p.depth; ++k) copy_row(b + k * p.columns + first, count, 1, to[k], kPanel);
  } else if (p.b_transposed) {
    pack_strip({count, p.depth, 1, 0, p.depth, Multiples(p.depth, kPanel).data()}, b + first * p.depth,
               to.data);
  } else {
    const gemm::Piece piece = {first, 0, count};
    copy_rows<B>({b, Multiples(p.depth, p.columns).data()}, p.depth, to.data, kPanel, {&piece, 1});
  }
}

template <class A, class B, class C>
void multiply_indirect(const Problem& p, Operands<A, B, C> operands) {
  const int64_t vectors = ceil_div(p.columns, kL), widest = widest_for(vectors), pitch = widest * kL;
  const int64_t count = ceil_div(vectors, widest);
  const Scratch b(count * p.depth * pitch * kSize<B>);
  Table<gemm::Panel> panels;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = i * vectors / count * kL, end = min(p.columns, (i + 1) * vectors / count * kL);
    panels.push({0, i * p.depth * pitch, first, end - first, i, count});
    copy_panel(p, operands.b, first, end - first, {b.as<B>() + panels[i].b, pitch});
  }

  // A transposed A is read in whole tiles, and so beyond its end.
  const Scratch a((p.rows * p.depth + (p.a_transposed ? gemm::kMostTileRows : 0)) * kSize<A>);
  std::memcpy(a.as<A>(), operands.a, p.rows * p.depth * sizeof(A));
  const Multiples a_at(p.rows, p.depth), c_at(p.rows, p.columns);
  const gemm::Segment all = {0, 0, p.depth};
  multiply(gemm::Product<A, B, C>{p.rows,
                                  {a.as<A>(), p.a_transposed ? nullptr : a_at.data()},
                                  b.as<B>(),
                                  {operands.c, c_at.data()},
                                  {p.adds ? operands.addend : nullptr, p.adds ? c_at.data() : nullptr},
                                  {&all, 1},
                                  {panels.data(), count},
                                  widest,
                                  p.rows,
                                  pitch});
}

// fill(p, b, first column, columns, panel) makes each panel of B, in elements of type Packed.
template <class Packed, class A, class B, class C, class Fill>
void multiply_strided(const Problem& p, Operands<A, B, C> operands, Fill fill) {
  const Scratch b_memory(p.depth * kPanel * kSize<Packed>), c_memory(p.rows * kPanel * kSize<C>);
  const gemm::View<Packed> b = {b_memory.as<Packed>(), kPanel};
  const gemm::View<C> c = {c_memory.as<C>(), kPanel};
  const gemm::View<const A> a = {operands.a, p.a_transposed ? p.rows : p.depth};
  for (int64_t first = 0; first < p.columns; first += kPanel) {
    const int64_t count = min(kPanel, p.columns - first);
    fill(p, operands.b, first, count, b);
    for (int64_t i = 0; i < p.rows && p.adds; ++i)
      std::memcpy(c[i], operands.addend + i * p.columns + first, count * sizeof(C));
    multiply<A, Packed, C>(p.a_transposed ? transposed(a) : row_major(a), b, p.rows, p.depth, c, p.adds);
    for (int64_t i = 0; i < p.rows; ++i)
      std::memcpy(operands.c + i * p.columns + first, c[i], count * sizeof(C));
  }
}

template <class A, class B, class C>
void multiply_stored(const Problem& p, Operands<A, B, C> operands) {
  multiply_strided<B>(p, operands, copy_panel<B>);
}

template <class A, class B, class C>
void multiply_packed(const Problem& p, Operands<A, B, C> operands) {
  multiply_strided<float>(p, operands, pack_panel<B>);
}

}  // namespace

// Like the library's kernels, these leave empty sums to the general one.
Plan* indirect(const Problem& p, const Tuning& /*tuning*/) {
  return p.depth == 0 ? nullptr : typed_plan(p, [=](auto operands) { multiply_indirect(p, operands); });
}

Plan* strided(const Problem& p, const Tuning& /*tuning*/) {
  return p.depth == 0 ? nullptr : typed_plan(p, [=](auto operands) { multiply_stored(p, operands); });
}

Plan* packed(const Problem& p, const Tuning& /*tuning*/) {
  return p.depth == 0 ? nullptr : typed_plan(p, [=](auto operands) { multiply_packed(p, operands); });
}

}  // namespace poolgrad::typed_product::POOLGRAD_ISA
