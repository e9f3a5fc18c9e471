// Any pass as products in scaled int16, where the node allows that and it is the fastest way.
#include "families/convolution/int16_product.h"
#include "families/convolution/patches.h"
#include "families/convolution/weights.h"
#include "families/convolution/winograd_tiles.h"

namespace poolgrad::convolution {
namespace {

// Lines that lie `line_step` apart, with their elements `depth_step` apart. One of the two is 1.
Operand matrix(const float* data, int64_t line_step, int64_t depth_step) {
  return {{data, ElementType::Float32, depth_step == 1 ? line_step : depth_step, depth_step == 1}};
}

Operand quantised_weights(const Flow& flow, const Call& call, const Routines& routines) {
  Operand w = {{nullptr, ElementType::Float32, 0, flow.transposed}};
  w.gather = [&](Range lines, Range depths, gemm::View<float> to) {
    routines.dequantise(flow.levels, call, flow.transposed ? lines : depths, flow.transposed ? depths : lines,
                        to);
  };
  w.round = [&](Range lines, Range depths, const gemm::Quantised& to) {
    return routines.round_levels(flow, call, lines, depths, to);
  };
  w.locate = [&](Range lines, Range depths, gemm::Prefetch* two) {
    const Levels& format = flow.levels;
    const Range rows = flow.transposed ? lines : depths, columns = flow.transposed ? depths : lines;
    if (length(rows) <= 0 || length(columns) <= 0) return;
    const LevelRow first(format, call, rows.begin);
    // A stretch may begin anywhere in a cache line.
    const auto stretches = [&](const void* row, int64_t bits, int64_t columns_each, int64_t pitch,
                               int64_t count) {
      const auto skipped = static_cast<uintptr_t>(columns.begin / columns_each * bits / 8);
      return gemm::Prefetch{reinterpret_cast<uintptr_t>(row) + skipped,
                            length(columns) / columns_each * bits / 8 + kCacheLine, pitch, count};
    };
    two[0] = stretches(first.levels, format.bits, 1, format.row_bytes, length(rows));
    two[1] = stretches(first.scales, 32, format.block_columns, format.scales_in_row * kFloatBytes,
                       length(rows) / format.block_rows);
  };
  return w;
}

// Weights with several taps are multiplied as a matrix [tap][depth][column], with the taps in the order of
// the patches. Calls body(strip, its offset in W, its offset in the matrix) for parts that cover them.
template <class Body>
void for_each_strip(const Call& call, const Flow& flow, const std::vector<Patches>& phases, int64_t pitch,
                    const Tuning& tuning, Body body) {
  constexpr int64_t kColumns = 64, kDepths = 16;
  std::vector<int64_t> packed_at(kDepths * flow.taps);
  int64_t first = 0;
  for (const Patches& patches : phases) {
    for (int64_t tap = 0; tap < patches.taps; ++tap, first += flow.depth) {
      const int64_t number = patches.tap_in_weights(tap);
      for (int64_t i = 0; i < kDepths; ++i) packed_at[i * flow.taps + number] = (first + i) * pitch;
    }
  }
  const int64_t across = ceil_div(flow.depth, kDepths);
  const Split split(ceil_div(flow.columns, kColumns) * across, 2 * first * pitch * kFloatBytes, tuning);
  call.parallel(split.tasks, [&](int64_t task) {
    for (int64_t unit = split.of(task).begin; unit < split.of(task).end; ++unit) {
      const int64_t column = unit / across * kColumns, depth = unit % across * kDepths;
      const int64_t depths = min(kDepths, flow.depth - depth),
                    runs = flow.depth_stride == flow.taps ? 1 : depths;
      const Strip strip = {min(kColumns, flow.columns - column),
                           flow.column_stride,
                           runs,
                           flow.depth_stride,
                           depths * flow.taps / runs,
                           packed_at.data()};
      body(strip, column * flow.column_stride + depth * flow.depth_stride, depth * pitch + column);
    }
  });
}

// Y or dX: a product for each phase.
Plan* plan_result(const Flow& flow, const std::vector<Patches>& phases, const Tuning& tuning,
                  const Routines& routines) {
  std::vector<Int16Product> products;
  products.reserve(phases.size());
  for (const Patches& patches : phases)
    products.emplace_back(Int16Product::Sizes{patches.cells, flow.columns, patches.taps * flow.depth}, tuning,
                          routines.int16);
  return plan_of([=, &routines](const Call& call) {
    const float *source = call.input<float>(0), *weights = call.input<float>(1);
    const int64_t pitch = spread_pitch(flow.columns);
    const Scratch packed(flow.taps > 1 ? flow.taps * flow.depth * pitch * kFloatBytes : 0);
    if (flow.taps > 1) {
      for_each_strip(call, flow, phases, pitch, tuning, [&](const Strip& strip, int64_t from, int64_t to) {
        routines.pack(strip, weights + from, packed.as<float>() + to);
      });
    }
    int64_t taps_before = 0;
    for (size_t i = 0; i < phases.size(); taps_before += phases[i++].taps) {
      const Patches& patches = phases[i];
      Operand a = matrix(source, flow.depth, 1);
      Operand b = flow.taps > 1 ? matrix(packed.as<float>() + taps_before * flow.depth * pitch, 1, pitch)
                                : matrix(weights, flow.column_stride, flow.depth_stride);
      if (flow.levels.bits > 0) b = quantised_weights(flow, call, routines);
      Result c = {call.output<float>(0), flow.columns, flow.addend_of(call, 0, nullptr).data,
                  flow.addend == Addend::Bias};
      if (!patches.is_dense()) {
        a.gather = [&](Range cells, Range depths, gemm::View<float> to) {
          patches.gather({source}, cells, depths, to);
        };
        c.locate = [&](Range cells, int64_t* at) { patches.locate(cells, at); };
      }
      products[i].run(call, a, b, c);
    }
    return true;
  });
}

// dW sums over the cells. With one tap it is written as it lies, so X and dY may have to change places.
Plan* plan_weights(const Flow& flow, const Patches& patches, const Tuning& tuning, const Routines& routines) {
  const bool exchanges = flow.taps == 1 && flow.column_stride != 1;
  const int64_t depths = flow.taps * flow.depth, columns = exchanges ? depths : flow.columns;
  const int64_t parts =
      parts_for(flow, tuning, patches.cells, max(4 * routines.lanes, tuning.tile_bytes / 8));
  const Int16Product product({exchanges ? flow.columns : depths, columns, patches.cells, true, parts}, tuning,
                             routines.int16);
  return plan_of([=, &routines](const Call& call) {
    const AnyRows source = {call.inputs[1], nullptr, flow.x_type};
    Operand x = {{source.data, source.type, flow.depth, false}};
    const Scratch bias_parts(flow.with_bias ? product.runs() * flow.columns * kFloatBytes : 0);
    Operand dy = {{call.input<float>(0), ElementType::Float32, flow.columns, false}};
    if (flow.with_bias) dy.source.sums = bias_parts.as<float>();
    if (!patches.is_dense()) {
      x.gather = [&](Range lines, Range cells, gemm::View<float> to) {
        patches.gather(source, cells, lines, to);
      };
    }
    const Scratch packed(flow.taps > 1 ? depths * columns * kFloatBytes : 0);
    auto* const dw = call.output<float>(0);
    sum_parts(
        flow, tuning, call, product.parts(), flow.taps > 1 ? packed.as<float>() : dw,
        [&](float* first) { product.run(call, exchanges ? dy : x, exchanges ? x : dy, {first, columns}); });
    if (flow.with_bias)
      add_parts(tuning, call, dy.source.sums, product.runs(), flow.columns, call.output<float>(1));
    if (flow.taps == 1) return true;
    for_each_strip(call, flow, {patches}, columns, tuning, [&](const Strip& strip, int64_t to, int64_t from) {
      routines.unpack(strip, packed.as<float>() + from, dw + to);
    });
    return true;
  });
}

// Costs count multiplications in float32, and are what each element takes beyond the direct kernel's work.
bool is_faster(const Flow& flow, const std::vector<Patches>& phases, const Routines& routines) {
  if (routines.lanes < flow.most_lanes) return false;  // the rival is the widest build
  const bool sums_cells = flow.pass == Pass::WeightGrad;
  const auto lanes = static_cast<double>(routines.lanes);
  const double of_quantising = 0.9 * lanes, of_scaling = 0.75 * lanes;
  const auto columns = static_cast<double>(flow.columns);
  double cost = 0;
  for (const Patches& patches : phases) {
    const auto cells = static_cast<double>(patches.cells),
               depth = static_cast<double>(patches.taps * flow.depth);
    const auto in_piece = static_cast<double>(flow.axes[kWidth].kernel * flow.depth);
    const double of_gathering = patches.is_dense() ? 0 : lanes * (sums_cells ? 0.25 : 0.5 + 20 / in_piece);
    cost += cells * depth * (columns / routines.int16.speedup() + of_quantising + of_gathering) +
            cells * columns * (sums_cells ? of_quantising : of_scaling) + depth * columns * of_quantising;
  }
  const auto tiles = flow.x_type == ElementType::Float32 ? Tiles::choose(flow, routines) : std::nullopt;
  return cost < (tiles ? tiles->cost : Regions(flow).products());
}

}  // namespace

Plan* plan_int16(const Problem& problem, const Tuning& tuning, const Routines& routines) {
  if (problem.int16 == Int16::Never || problem.groups > 1) return nullptr;
  const Flow flow(problem);
  const std::vector<Patches> phases = Patches::all_of(flow, routines);
  int64_t taps = 0;
  for (const Patches& patches : phases) taps += patches.taps;
  if (taps != flow.taps || !Regions(flow).fit()) return nullptr;  // some taps reach no cell
  if (problem.int16 == Int16::WhereFaster && !is_faster(flow, phases, routines)) return nullptr;
  return flow.pass == Pass::WeightGrad ? plan_weights(flow, phases[0], tuning, routines)
                                       : plan_result(flow, phases, tuning, routines);
}

}  // namespace poolgrad::convolution
