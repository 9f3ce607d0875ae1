// The tensors of a checkpoint, from its config alone.
#pragma once

#include "formats/safetensors.h"
#include "model/model.h"

namespace gloam {

// The precision that a config's dtype names, if gloam reads it.
at::ScalarType declared_type(const Config& config);

// What a checkpoint of this config holds, as its family is published: with the MTP block unless --layers cuts the
// model, and quantised as the config says. A vision tower is not listed.
std::vector<TensorInfo> published_tensors(const Config& config, ModelSettings settings);

// As the headers of the files would count them, so with the scales of quantised tensors.
struct Totals {
  int64_t tensors = 0;
  int64_t elements = 0;
  int64_t bytes = 0;

  void add(const TensorInfo& tensor);
  Totals& operator+=(const Totals& other);
};

}  // namespace gloam
