#include <cmath>

#include "trial.h"

namespace poolgrad::test {
namespace {

// Boxes of any size and direction, in and around X.
void fill_boxes(const Trial& trial, Tensors& inputs, Random& random) {
  const Shape& x = trial.inputs.shapes[1];
  const double reach = static_cast<double>(max(x[2], x[3]) + 6),
               scale = trial.attributes.real("spatial_scale");
  Tensor &rois = inputs[2], &images = inputs.back();
  for (int64_t i = 0; i < rois.size(); ++i) {
    rois.set(i, (static_cast<double>(random() % 256) / 256 * reach - 3) / std::max(1.0, std::abs(scale)));
  }
  const int64_t boxes = rois.shape()[0], step = trial.is("RoiAlignGrad") ? 1 : 5;
  for (int64_t box = 0; box < boxes; ++box) images.set(box * step, static_cast<double>(random() % x[0]));
  if (!trial.stray || boxes == 0) return;
  const double strays[] = {-1, static_cast<double>(x[0]), 1e4, -1e18, NAN, INFINITY};
  rois.set(static_cast<int64_t>(random()) % rois.size(), strays[random() % 6]);
  if (random() % 2 == 0) images.set(0, strays[random() % 4]);
}

void draw_boxes(Choices& choices, Trial& trial) {
  Shape x = {choices.between(1, 3), choices.between(1, 20), choices.between(1, 14), choices.between(1, 14)};
  trial.set({"spatial_scale", choices.one_in(2) ? 1.0F : 0.7F});
  if (trial.is("RoiAlignGrad")) {
    trial.set({"mode", choices.one_in(2) ? "avg" : "max"});
    trial.set({"coordinate_transformation_mode", choices.one_in(2) ? "half_pixel" : "output_half_pixel"});
    trial.set({"sampling_ratio", static_cast<int>(choices.between(0, 3))});
  }
  sometimes_spoil(choices, trial, x);
  const int64_t boxes = choices.between(0, 6);
  trial.inputs.shapes = {{boxes, x[1], choices.between(1, 7), choices.between(1, 7)}, x, {boxes, 5}};
  if (trial.is("RoiAlignGrad")) {
    trial.inputs.shapes[2][1] = 4;
    trial.inputs.shapes.push_back({boxes});
    trial.cost = 1000 * std::pow(trial.attributes.integer("sampling_ratio", 0), 2);
  }
  trial.terms = {0};
  trial.fill = fill_boxes;
}

[[maybe_unused]] const bool kRegistered = register_drawer({"RoiAlignGrad", "MaxRoiPoolGrad"}, draw_boxes);

}  // namespace
}  // namespace poolgrad::test
