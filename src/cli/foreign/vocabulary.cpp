#include "cli/foreign/vocabulary.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace gloam::cli::foreign {
namespace {

using enum Term::Kind;

// The first that matches counts.
// clang-format off
constexpr auto kTerms = std::to_array<Term>({
    {"model model_name_or_path base_model", kRenamed, "model", ""},
    {"adapters adapter_name_or_path lora_model_dir", kRenamed, "adapter", ""},
    {"dataset datasets dataset_name pretraining_dataset", kRelated, "dataset", "and takes a file, a folder or a hub id"},
    {"val_dataset eval_dataset test_datasets", kRelated, "eval-dataset", ""},
    {"dataset_dir", kRelated, "dataset", "and takes the file itself"},
    {"split_dataset_ratio val_size val_set_size", kRenamed, "eval-share", ""},
    {"max_length cutoff_len sequence_len max_seq_length", kRenamed, "max-length", ""},
    {"truncation_strategy excess_length_strategy", kRelated, "overlong", ""},
    {"mask_history loss_scale", kRelated, "loss-on", ""},
    {"preprocessing_num_workers dataset_num_proc dataset_processes", kRenamed, "data-processes", ""},
    {"output_dir", kRenamed, "output-dir", ""},
    {"overwrite_output_dir", kRelated, "overwrite", "and is best given on the command line"},
    {"resume_from_checkpoint auto_resume_from_checkpoints", kRelated, "resume", "and reads only gloam's own checkpoints"},
    {"train_type tuner_type sft_type finetuning_type use_peft", kRelated, "tuner", ""},
    {"stage rlhf_type rl pref_loss loss_type", kRelated, "objective", ""},
    {"lora_rank lora_r rank", kRenamed, "lora-rank", ""},
    {"lora_alpha", kRenamed, "lora-alpha", ""},
    {"lora_dropout", kRenamed, "lora-dropout", ""},
    {"use_rslora peft_use_rslora", kRenamed, "use-rslora", ""},
    {"system default_system default_system_message", kRenamed, "system", ""},
    {"max_samples", kRenamed, "max-rows", ""},
    {"target_modules lora_target lora_target_modules lora_target_linear lora_target_parameters", kRelated, "target-modules", ""},
    {"modules_to_save lora_modules_to_save additional_target", kRenamed, "modules-to-save", ""},
    {"unfrozen_parameters freeze_trainable_layers freeze_trainable_modules trainable_parameters", kRelated, "train-only", ""},
    {"per_device_train_batch_size micro_batch_size gradient_accumulation_steps global_batch_size", kRelated, "batch-size", "and counts a step's samples over all devices and all accumulation"},
    {"packing sample_packing neat_packing", kRelated, "batch-tokens", "and counts a step in tokens; samples are always packed, and never see each other"},
    {"learning_rate lr", kRenamed, "learning-rate", ""},
    {"num_train_epochs num_epochs", kRenamed, "epochs", ""},
    {"max_steps", kRenamed, "max-steps", ""},
    {"lr_scheduler_type lr_scheduler", kRenamed, "lr-scheduler", ""},
    {"warmup_steps", kRenamed, "warmup-steps", ""},
    {"warmup_ratio", kRenamed, "warmup-ratio", ""},
    {"cosine_min_lr_ratio min_lr", kRelated, "min-learning-rate", ""},
    {"optim optimizer", kRelated, "optimizer", "and keeps its state in float32"},
    {"weight_decay", kRenamed, "weight-decay", ""},
    {"adam_beta1", kRenamed, "adam-beta1", ""},
    {"adam_beta2", kRenamed, "adam-beta2", ""},
    {"adam_epsilon", kRenamed, "adam-epsilon", ""},
    {"max_grad_norm", kRenamed, "max-grad-norm", ""},
    {"seed", kRenamed, "seed", ""},
    {"torch_dtype dtype", kRenamed, "dtype", ""},
    {"bf16 bfloat16 pure_bf16 fp16 float16", kRelated, "dtype", "and is bfloat16 or float32"},
    {"save_steps", kRenamed, "save-steps", ""},
    {"saves_per_epoch save_strategy", kRelated, "save-steps", "and without it a run saves every 15 minutes"},
    {"save_total_limit", kRenamed, "keep-checkpoints", ""},
    {"load_best_model_at_end", kRenamed, "keep-best", ""},
    {"eval_steps", kRenamed, "eval-steps", ""},
    {"evals_per_epoch eval_strategy evaluation_strategy", kRelated, "eval-steps", "and without it a run evaluates at its end"},
    {"beta pref_beta rl_beta dpo_beta orpo_alpha", kRenamed, "beta", ""},
    {"rpo_alpha pref_ftx", kRenamed, "sft-coef", ""},
    {"simpo_gamma", kRenamed, "simpo-gamma", ""},
    {"desirable_weight kto_chosen_weight kto_desirable_weight", kRenamed, "desirable-weight", ""},
    {"undesirable_weight kto_rejected_weight kto_undesirable_weight", kRenamed, "undesirable-weight", ""},
    {"reward_funcs external_plugins", kRelated, "reward", "and takes FILE.py:FUNCTION"},
    {"num_generations", kRenamed, "num-generations", ""},
    {"num_iterations", kRenamed, "num-iterations", ""},
    {"max_completion_length", kRenamed, "max-new-tokens", ""},
    {"temperature", kRenamed, "temperature", ""},
    {"epsilon", kRenamed, "clip-low", ""},
    {"epsilon_high", kRenamed, "clip-high", ""},
    {"importance_sampling_level", kRenamed, "importance-sampling-level", ""},
    {"teacher_model teacher_model_name_or_path", kRenamed, "teacher", ""},
    {"use_vllm", kRelated, "sampler", "and takes a server's URL; without it gloam draws the answers itself"},
    {"tensor_parallel_size tensor_model_parallel_size", kRenamed, "tensor-parallel", ""},
    {"context_parallel_size sequence_parallel_size", kRenamed, "context-parallel", ""},
    {"pipeline_model_parallel_size", kRenamed, "pipeline-parallel", ""},
    {"expert_parallel_size expert_model_parallel_size", kRenamed, "expert-parallel", ""},
    {"deepspeed fsdp fsdp_* dp_shard_size dp_replicate_size", kRelated, "zero", "and `gloam plan` says whether you need it"},
    {"activation_offloading offload_optimizer offload_model", kRelated, "offload", ""},
    {"gradient_checkpointing gradient_checkpointing_kwargs disable_gradient_checkpointing", kNeedless, "", "--recompute goes by the memory at hand"},
    {"template chat_template", kMissing, "", "gloam takes the model's own template, or the file after --chat-template"},
    {"report_to use_wandb use_swanlab use_mlflow", kRelated, "report-to", "and takes wandb, swanlab and mlflow; TensorBoard's files are always written"},
    {"wandb_* swanlab_* mlflow_* run_name", kRelated, "report-to", "and each tracker reads its own environment variables, such as WANDB_PROJECT"},
    {"load_in_4bit load_in_8bit quantization_bit quantization_method quant_bits quant_method bnb_*", kMissing, "", "gloam trains on a checkpoint that is quantised already, as by `gloam export --save-dtype int4`"},
    {"image_* video_* max_pixels freeze_vit freeze_aligner freeze_vision_tower freeze_multi_modal_projector processor_type", kMissing, "", "gloam reads text only"},
    {"neftune_noise_alpha use_dora peft_use_dora loraplus_* use_galore label_smoothing_factor train_on_inputs train_on_prompt early_stopping_patience", kMissing, "", ""},
    {"padding_free pad_to_sequence_len eval_sample_packing group_by_length per_device_eval_batch_size eval_batch_size", kNeedless, "", "gloam packs samples, and never pads"},
    {"attn_impl attn_implementation flash_attn flash_attention sdp_attention use_liger_kernel enable_liger_kernel liger_* cut_cross_entropy lora_mlp_kernel lora_qkv_kernel lora_o_kernel torch_compile tf32 use_unsloth use_kernels experts_impl experts_implementation", kNeedless, "", "gloam has its own kernels"},
    {"logging_* plot_loss", kNeedless, "", "every step is logged and plotted"},
    {"vllm_* sleep_level", kNeedless, "", "gloam starts no server"},
    {"do_train do_eval trust_remote_code model_type tokenizer_type dataloader_* overwrite_cache load_from_cache_file dataset_prepared_path remove_unused_columns ddp_* strict save_only_model", kNeedless, "", ""},
});

constexpr auto kCommands = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"merge merge-lora merge_lora convert quantize", "`gloam export` merges an adapter, and changes a checkpoint's precision."},
    {"sft pt pretrain finetune fine-tune", "`gloam train` does that."},
    {"rlhf dpo kto orpo grpo", "`gloam train` does that, with --objective."},
    {"infer inference predict sample", "`gloam generate` answers prompts, and `gloam chat` talks."},
    {"evaluate", "`gloam eval` does that."},
    {"preprocess", "`gloam prepare` does that."},
    {"deploy serve api webui web-ui webchat app", "gloam has no server. vLLM or SGLang serves what it saves."},
});
// clang-format on

bool is_among(std::string_view name, std::string_view names) {
  return std::ranges::any_of(split(names, ' '), [&](std::string_view known) {
    return known.ends_with('*') ? name.starts_with(known.substr(0, known.size() - 1)) : name == known;
  });
}

}  // namespace

const Term* find_term(std::string name) {
  std::ranges::replace(name, '-', '_');
  const auto* term = std::ranges::find_if(kTerms, [&](const Term& each) { return is_among(name, each.names); });
  return term != kTerms.end() ? term : nullptr;
}

std::string explain(const Term& term) {
  const bool remarks = !term.remark.empty();
  if (!term.ours.empty()) return concat("is --", term.ours, " here", remarks ? ", " : "", term.remark, ".");
  return concat(term.kind == Term::kNeedless ? "is not needed" : "has no counterpart", remarks ? ": " : "", term.remark,
                ".");
}

std::optional<std::string_view> instead_of_command(std::string_view name) {
  for (const auto& [names, advice] : kCommands) {
    if (is_among(name, names)) return advice;
  }
  return std::nullopt;
}

}  // namespace gloam::cli::foreign
