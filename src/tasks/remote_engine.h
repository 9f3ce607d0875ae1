// An Engine that another process drives: python/gloam/engine.py is the other end.
//
// Each line from the caller is a JSON object with an `id`, the name of a `call` and its arguments. Each gets one line
// back, with that `id` and a `result` or an `error`. The first line out has the id 0, and says that the model is
// loaded. A line that comes while a call runs cuts that call short, if it changes nothing.
#pragma once

#include "base/line_socket.h"
#include "engine/engine.h"

namespace gloam {

struct RemoteSettings {
  Sources sources;
  EngineSettings engine;
  Json text_options;
  std::optional<int64_t> max_length;  // none for the model's context
  double learning_rate;               // for a step that names none
  std::optional<at::ScalarType> saved_type;
};

// Returns once the caller has closed its end. Only rank 0 uses the socket.
void serve_engine(const RemoteSettings& settings, LineSocket& caller, World& world);

}  // namespace gloam
