// What vLLM and SGLang make of gloam's results, by their sources.
#pragma once

#include "model/model.h"

namespace gloam {

// Why the server would not apply factors on this module, given an adapter beside its base. Nothing if it would.
std::optional<std::string_view> why_vllm_ignores(const Projection& projection);
std::optional<std::string_view> why_sglang_ignores(const Model& model, const Projection& projection);

// Whether it is one of the default targets: those of all-linear that both apply.
bool is_served(const Model& model, const Projection& projection);

// Warns about each choice of the user's that a server would not follow.
void warn_about_serving(const Model& model, bool has_whole_modules);

// Refuses a model whose config.json a server would read as another model.
void require_servable(const Model& model);

// Adds the keys that transformers does without, but that the servers lack a default for, or have another for.
void add_server_keys(Json& config);

// For a config that gloam makes anew.
void require_dense_layers_first(const Json& config);

}  // namespace gloam
