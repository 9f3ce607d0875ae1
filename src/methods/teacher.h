// The model that scores a student's answers in distillation.
#pragma once

#include "methods/go_between.h"
#include "methods/method.h"

namespace gloam {

class Teacher {
 public:
  // A checkpoint is loaded beside the student, on the same ranks. Another vocabulary is refused.
  Teacher(const OnPolicySettings& settings, const Engine& student, GoBetween& go_between);

  // Of a checkpoint's weights. Null for a server, whose address may change.
  Json fingerprint() const;

  // [the batch's tokens], float32: each labelled token's log-probability.
  Tensor score(const Batch& batch, double temperature);

  static Config find_config(const std::string& name, TextWorker& worker, World& world);

  // The student's layout, as far as it applies to this model.
  static MeshSettings mesh_for(const Model& declared, MeshSettings of_student);

 private:
  void load(const std::string& name, const Engine& student);
  Tensor ask_server(const Batch& batch);

  GoBetween* go_between_;
  Json address_;  // of a server
  std::unique_ptr<Engine> engine_;
};

}  // namespace gloam
