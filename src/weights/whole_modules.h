// Modules of which an adapter holds a whole copy: PEFT's modules_to_save.
#pragma once

#include "formats/peft.h"
#include "model/model.h"

namespace gloam {

// A tensor of the model, under a name that it has in the adapter. A tied embedding is there twice.
struct WholeTensor {
  std::string name;
  Parameter* parameter;
};

// The model's config as the adapter needs it. PEFT gives a tied embedding or head a copy of its own, unless it is told
// to keep them tied.
Config config_under(const LoraConfig& adapter, const Config& file_config);

Json with_untied_head(Json file_config);

// The adapter's config with the modules that --modules-to-save means, and without factors inside them. A tied embedding
// and head stay tied. A name that matches nothing is an error.
LoraConfig with_whole_modules(const LoraConfig& adapter, Model& model, const std::vector<std::string>& names);

std::vector<WholeTensor> whole_tensors(Model& model, const LoraConfig& adapter);

// Puts the adapter's values in place of the base's.
void load_whole_tensors(std::span<const WholeTensor> tensors, const Weights& stored);

}  // namespace gloam
