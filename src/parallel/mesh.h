// How the ranks divide the work. A rank's number counts through pipeline, data, context and tensor parallel, the last
// fastest, so that the chattiest groups share a machine.
#pragma once

#include <string>

#include "parallel/world.h"

namespace gloam {

struct MeshSettings {
  int64_t tensor = 1;
  int64_t context = 1;
  int64_t pipeline = 1;
  int64_t expert = 1;
  bool sequence_parallel = true;
  int64_t zero = 1;

  // Refuses sizes that do not fit this many ranks.
  void check(int64_t ranks) const;
};

struct Mesh {
  // One rank.
  Mesh() = default;
  Mesh(const MeshSettings& chosen, World& world);
  Mesh(const Mesh&) = delete;  // placements point at its groups
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh() = default;

  std::string describe() const;

  MeshSettings settings;
  Group all, tensor, context, data, pipeline;
  Group expert;  // neighbouring ranks of a stage, which hold all experts between them

  // The ranks that hold the same values as this one, of a parameter that is...
  Group stage;            // not split
  Group slice_replicas;   // split by tensor parallel
  Group expert_replicas;  // an expert's
  Group tied_replicas;    // split by tensor parallel, and used by both the first and the last stage
};

}  // namespace gloam
