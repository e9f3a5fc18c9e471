// Reads and writes a bundle's state, as Python's `load_state` and `save_state` do.
#pragma once

#include "trainer/bundle.h"

namespace poolgrad::trainer {

class StateFile {
 public:
  // Fills the bundle's tensors and scalars, from a safetensors file of any layout.
  StateFile(Bundle& bundle, std::istream& stream);

  // Always in the layout that the bundle's model.onnx refers to.
  void save(const Path& folder);

 private:
  void check_meaning() const;
  void read_scalars();
  void read_tensors(Json::Members entries, std::istream& stream);
  std::vector<const Stored*> saved() const;
  std::string new_header(uint32_t sum) const;
  std::string scalars_text() const;
  uint32_t checksum_with(const std::string& scalars) const;

  Bundle& bundle_;
  std::string header_;  // as last read or written
  Json::Members metadata_;
};

}  // namespace poolgrad::trainer
