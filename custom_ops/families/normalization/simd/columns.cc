// Batch and group norms, forward: one pass for the statistics and one for Y.
#include "families/normalization/simd/lines.h"

namespace poolgrad::normalization::POOLGRAD_ISA {
namespace {

// A block's sums are of distances from its own first line, which keeps them small enough for float32.
// They then move to the common origin in float64. All of the block's lines have `width` elements.
void add_block(const float* block, int64_t lines, int64_t width, const float* origin, double* sums,
               double* squares) {
  const Arrays<float> arrays(3, width);
  float *const near = arrays[0], *const near_sums = arrays[1], *const near_squares = arrays[2];
  std::memcpy(near + width, origin + width, (arrays.pitch() - width) * sizeof(float));
  std::memcpy(near, block, width * sizeof(float));
  for (const float* line = block + width; line != block + lines * width; line += width) {
    for_each_vector({0, width}, [&](auto at) POOLGRAD_INLINED {
      const WholeVector padded{at.offset};
      const Floats distance = at.inside(load_ahead(at, line) - padded.load(near));
      padded.store(near_sums, padded.load(near_sums) + distance);
      padded.store(near_squares, multiply_add(distance, distance, padded.load(near_squares)));
    });
  }
  for (int64_t i = 0; i < width; i += kLanes<double>) {
    const Doubles step = load_doubles(near + i) - load_doubles(origin + i),
                  near_sum = load_doubles(near_sums + i);
    const Doubles sum = near_sum + step * static_cast<double>(lines);
    store(sums + i, load(sums + i) + sum);
    store(squares + i, load(squares + i) + load_doubles(near_squares + i) + step * (sum + near_sum));
  }
}

void measure(const Problem& problem, const Lines& lines, const Call& call, const Forward& tensors,
             int64_t image) {
  const int64_t group_width = problem.channels / problem.groups;
  const Arrays<float> origins(1, lines.width);
  float* const origin = origins[0];  // each group's first element
  for (int64_t first = 0; first < problem.channels; first += group_width) {
    for (int64_t i = 0; i < group_width; ++i) origin[first + i] = tensors.x[image * lines.size + first];
  }
  lines.repeat(origin, problem.channels);

  const Totals totals(lines.chunks.tasks, lines.width);
  call.parallel(lines.chunks.tasks, [&](int64_t turn) {
    const int64_t task = lines.backwards(turn);
    totals.start(task);
    for (Range left = lines.chunk(image, task); length(left) > 0;) {
      const int64_t width = min(lines.width, length(left)), count = min(kLinesInBlock, length(left) / width);
      add_block(tensors.x + left.begin, count, width, origin, totals.first(task), totals.second(task));
      left.begin += count * width;
    }
  });
  totals.combine(problem.channels);

  for (int64_t group = 0; group < problem.groups; ++group) {
    Moments moments{origin[group * group_width], 0, 0};
    for (int64_t channel = group * group_width; channel < (group + 1) * group_width; ++channel) {
      moments.sum += totals.first()[channel];
      moments.sum_of_squares += totals.second()[channel];
    }
    write_statistics(problem, tensors, image * problem.groups + group, moments);
  }
}

// A large Y goes straight to memory, which saves reading it first, unless it has just been read anyway.
bool streams(const Lines& lines, const Forward& tensors) {
  return lines.leaves_cache && lines.size % kLanes<float> == 0 && lines.width % kLanes<float> == 0 &&
         tensors.y != tensors.x && tensors.y != tensors.addend &&
         reinterpret_cast<uintptr_t>(tensors.y) % kVectorBytes == 0;
}

template <class Curve>
POOLGRAD_NOINLINE void write_chunk(Curve curve, Affine affine, Keeper keeper, const Forward& tensors,
                                   const Lines& lines, Range chunk) {
  const bool streaming = streams(lines, tensors);
  for (int64_t start = chunk.begin; start < chunk.end; start += lines.width) {
    const Source x(tensors, start);
    const float* const addend = from(tensors.addend, start);
    BFloat16* const kept = from(tensors.kept_out, start);
    float* const y = tensors.y + start;
    for_each_vector({0, min(lines.width, chunk.end - start)}, [&](auto at) POOLGRAD_INLINED {
      const Floats centred = affine.centred(at, x), normalised = affine.argument(at, centred);
      const Floats argument = addend ? normalised + load_ahead(at, addend) : normalised,
                   value = curve.value(argument);
      if (kept) keeper.store(at, kept, centred, argument);
      streaming ? stream(y + at.offset, value) : at.store(y, value);
    });
  }
  if (streaming) finish_streaming();
}

void normalize(const Problem& problem, const Lines& lines, const Call& call, int64_t image) {
  const Forward tensors(problem, call);
  if (!problem.frozen) measure(problem, lines, call, tensors, image);
  const Arrays<float> tables(3, lines.width, false);
  const Affine affine(problem, lines, tensors, image, tables);
  call.parallel(lines.chunks.tasks, [&](int64_t task) {
    activation::POOLGRAD_ISA::with_curve(problem.function, [&](auto curve) {
      write_chunk(curve, affine, Keeper(problem), tensors, lines, lines.chunk(image, task));
    });
  });
}

}  // namespace

Plan* columns(const Problem& problem, const Tuning& tuning) {
  if (problem.cells == 0 || !problem.centred) return nullptr;
  const Lines lines(problem, tuning);
  return plan_of([=](const Call& call) {
    call.parallel(lines.images.tasks, [&](int64_t task) {
      const Range images = lines.images.of(task);
      for (int64_t image = images.begin; image < images.end; ++image) normalize(problem, lines, call, image);
    });
    return true;
  });
}

}  // namespace poolgrad::normalization::POOLGRAD_ISA
