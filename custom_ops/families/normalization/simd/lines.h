// Batch and group norms see an image as lines of whole cells, so that each column belongs to one channel.
// A line holds several cells where that fills the vectors, and the image's last line may be short.
#pragma once

#include "families/normalization/simd/kept.h"
#include "families/normalization/simd/totals.h"

namespace poolgrad::normalization::POOLGRAD_ISA {

// Small images are shared among the tasks, and each stays in the cache for its second pass. Large ones are
// taken one at a time, and their lines are shared. So either `images` or `chunks` is a single task.
struct Lines {
  Lines(const Problem& problem, const Tuning& tuning)
      : size(problem.cells * problem.channels),
        width(cells_in_line(problem) * problem.channels),
        leaves_cache(problem.images * size * kSize<float> >= tuning.stream_bytes),
        shares_images(problem.images > 1 && size * kSize<float> <= 2 * tuning.block_bytes),
        images(split_for_totals(problem.images, 1, shares_images ? problem.images * size * 8 : 0, tuning)),
        chunks(split_for_totals(ceil_div(size, width), 32, shares_images ? 0 : size * 8, tuning)),
        cores(min(tuning.cores, chunks.tasks)) {}

  static int64_t cells_in_line(const Problem& problem) {
    constexpr int64_t kLeastWidth = 128, kMostWidth = 1024, kLeastLines = 16;
    const int64_t most = max(1, min(problem.cells / kLeastLines, kMostWidth / problem.channels));
    for (int64_t cells = 1; cells <= most; ++cells) {
      if (cells * problem.channels >= kLeastWidth && cells * problem.channels % kLanes<float> == 0)
        return cells;
    }
    return most;
  }

  // The elements of a task's lines, as offsets into X.
  Range chunk(int64_t image, int64_t task) const {
    const Range lines = chunks.of(task);
    return {image * size + lines.begin * width, image * size + min(size, lines.end * width)};
  }

  // onnxruntime gives each core a stretch of the tasks. In the first pass a core starts at the end of its
  // own, which the node before has left in its cache.
  int64_t backwards(int64_t task) const {
    const int64_t each = chunks.tasks / cores, core = min(task / each, cores - 1);
    return core * each + (core + 1 < cores ? (core + 1) * each : chunks.tasks) - 1 - task;
  }

  // Fills a line from its first cell.
  void repeat(float* line, int64_t channels) const {
    for (int64_t start = channels; start < width; start += channels) {
      std::memcpy(line + start, line, channels * sizeof(float));
    }
  }

  int64_t size, width;  // elements of an image and of a line
  bool leaves_cache, shares_images;
  Split images, chunks;
  int64_t cores;
};

// Also prefetches a page further along the tensor, since these loops outrun the CPU's own prefetching.
template <class At, class E>
POOLGRAD_INLINE Floats load_ahead(At at, const E* tensor) {
  prefetch(tensor, at.offset + 4096 / kSize<E>);
  return at.load(tensor);
}

// Takes a line of X to the activation's argument. Both directions use it, and so get the same bits.
struct Affine {
  // `tables` needs three arrays.
  template <class Tensors>
  Affine(const Problem& problem, const Lines& lines, const Tensors& tensors, int64_t image,
         const Arrays<float>& tables)
      : mean(tables[0]), gain(tables[1]), bias(tables[2]) {
    const int64_t group_width = problem.channels / problem.groups;
    for (int64_t index = image * problem.groups, channel = 0; channel < problem.channels; ++index) {
      for (const int64_t end = channel + group_width; channel < end; ++channel) {
        tables[0][channel] = tensors.mean ? tensors.mean[index] : 0;
        tables[1][channel] = tensors.inverse[index] * (tensors.scale ? tensors.scale[channel] : 1);
        tables[2][channel] = tensors.bias ? tensors.bias[channel] : 0;
      }
    }
    for (int table = 0; table < 3; ++table) lines.repeat(tables[table], problem.channels);
  }

  template <class At>
  POOLGRAD_INLINED Floats centred(At at, Source line) const {
    return line.kept ? load_ahead(at, line.kept) : load_ahead(at, line.x) - at.load(mean);
  }

  template <class At>
  POOLGRAD_INLINED Floats argument(At at, Floats centred) const {
    return multiply_add(centred, at.load(gain), at.load(bias));
  }

  const float *mean, *gain, *bias;
};

}  // namespace poolgrad::normalization::POOLGRAD_ISA
