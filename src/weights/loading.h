// Giving a model its values.
#pragma once

#include "formats/checkpoint.h"
#include "model/model.h"

namespace gloam {

// From the headers alone: every tensor that the model declares is there with its shape, and every other is carried.
void check_weights(const Model& model, const Weights& weights);

// The parameter that a stored tensor is a second copy of: a tied head's embedding. Null for all other names.
const Parameter* original_of(const Model& model, const std::string& name);

// The tensor whose trained values are saved under `name`. That is itself, unless it is a tied head, or the MTP block's
// own embedding or head. Those follow the model's if they came as copies, or if the block is in use with the model's.
std::string followed_by(const Model& model, const Weights& weights, const std::string& name);

// Takes this rank's part of the parameter from the tensor `name`.
void load(Parameter& parameter, const Weights& weights, const std::string& name);

// Loads every parameter that is not an adapter's. If it `offloads`, frozen matrices stay on the host.
void load_base(Model& model, const Weights& weights, bool offloads);

// For a GPU, once all parameters have their values: see model/bank.h.
void stack_experts(Model& model);

}  // namespace gloam
