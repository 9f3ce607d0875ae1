// Which architecture an adapter was made for. Its shapes do not tell: they may fit another model by chance.
#pragma once

#include "model/model.h"

namespace gloam {

// Under auto_mapping, where PEFT describes the base model. It warns of a key that it does not know anywhere else.
void record_architecture(Json& adapter_config, const Model& model);

// Goes by that record. For another trainer's adapter it goes by the base's folder if that is on this machine, and
// else by the class that PEFT has noted, if any.
void require_architecture(const Config& adapter_config, const Model& model);

}  // namespace gloam
