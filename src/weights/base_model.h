// The base model's config and tensors, as the adapter in use needs them.
#pragma once

#include "formats/checkpoint.h"
#include "model/model.h"
#include "weights/sources.h"

namespace gloam {

Config model_config(const Folders& folders);

// `model` was declared from `model_config`.
Weights model_weights(const Folders& folders, const Model& model);

}  // namespace gloam
