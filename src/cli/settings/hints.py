"""What an unknown key may have meant: its name in TRL, verl or prime-rl, or a slip of the finger."""

import difflib
from collections.abc import Callable, Sequence

from .schema import Key

_ARGS = "orchestrator.environment.args"

# Our key, or None if there is none; how their keys end; what differs.
_OTHER_NAMES: list[tuple[str | None, str, str]] = [
    ("model.name", "model_name_or_path model.path", ""),
    ("model.revision", "model_revision", ""),
    ("max_steps", "total_training_steps", ""),
    ("max_steps", "num_train_epochs total_epochs", "It counts steps, not epochs."),
    ("async_level", "max_async_level", ""),
    ("output_dir", "outputs_dir default_local_dir ckpt.path", ""),
    ("algorithm", "adv_estimator", ""),
    ("log.wandb", "report_to logger monitor wandb", "There is log.tensorboard too."),
    ("log.wandb.project", "project_name wandb.project", ""),
    ("log.wandb.name", "run_name experiment_name wandb.name", ""),
    ("log.level", "log_level", ""),
    ("ckpt.interval", "save_steps save_freq save_strategy", ""),
    ("ckpt.keep", "save_total_limit max_actor_ckpt_to_keep keep_last", ""),
    ("ckpt.keep_every", "keep_interval", ""),
    ("ckpt.resume_step", "resume resume_mode", ""),
    ("ckpt.resume_from", "resume_from_checkpoint resume_from_path", ""),
    ("trainer.workers", "n_gpus_per_node num_train_workers parallel", ""),
    ("trainer.dtype", "bf16", ""),
    ("trainer.activation_checkpointing", "gradient_checkpointing enable_gradient_checkpointing model.ac", ""),
    ("trainer.micro_batch_tokens", "ppo_max_token_len_per_gpu", ""),
    ("trainer.optim.lr", "learning_rate optim.lr", ""),
    ("trainer.optim.max_norm", "max_grad_norm grad_clip clip_grad", ""),
    ("trainer.optim.betas1", "adam_beta1 optim.betas optim.beta", ""),
    ("trainer.optim.betas2", "adam_beta2", ""),
    ("trainer.optim.eps", "adam_epsilon optim.epsilon", ""),
    ("trainer.scheduler.type", "lr_scheduler_type warmup_style", ""),
    ("trainer.scheduler.warmup_steps", "lr_warmup_steps", ""),
    ("trainer.scheduler.warmup_steps", "lr_warmup_steps_ratio", "It counts steps."),
    ("trainer.loss.kl_coef", "beta kl_loss_coef use_kl_loss", "It weighs the KL to the starting model."),
    ("trainer.loss.entropy_coef", "entropy_coeff", ""),
    ("trainer.loss.type", "loss_mode importance_sampling_level", ""),
    ("trainer.loss.type", "loss_type", "What the loss is divided by is trainer.loss.norm_type."),
    ("trainer.loss.norm_type", "loss_agg_mode", ""),
    ("trainer.loss.epsilon_low", "epsilon clip_ratio_low actor.clip_ratio", "It is for the loss type clip."),
    ("trainer.loss.epsilon_high", "clip_ratio_high", "It is for the loss type clip."),
    ("trainer.loss.mismatch_coef", "kl_tau", "It is for the loss type dppo."),
    ("trainer.loss.tau_positive", "sapo_temperature_pos tau_pos", "It is for the loss type sapo."),
    ("trainer.loss.tau_negative", "sapo_temperature_neg tau_neg", "It is for the loss type sapo."),
    ("trainer.lora", "use_peft model.lora", ""),
    ("trainer.lora.rank", "lora_r lora_rank lora.rank", ""),
    ("trainer.lora.alpha", "lora_alpha lora.alpha", ""),
    ("trainer.lora.target_modules", "lora_target_modules target_modules", ""),
    ("trainer.ppo.epochs", "num_iterations ppo_epochs", "Only the algorithm ppo trains a batch twice."),
    ("trainer.ppo.minibatches", "ppo_mini_batch_size", "It is their number, for the algorithm ppo."),
    ("trainer.ppo.value_clip", "cliprange_value", ""),
    ("trainer.ppo.kl_coef", "kl_ctrl.kl_coef use_kl_in_reward ppo.beta", ""),
    ("trainer.ppo.kl_target", "target_kl", ""),
    (
        "orchestrator.batch_size",
        "per_device_train_batch_size gradient_accumulation_steps generation_batch_size train_batch_size",
        "It counts all the rollouts of a step, which are split into passes without a setting.",
    ),
    ("orchestrator.micro_batch_size", "ppo_micro_batch_size ppo_micro_batch_size_per_gpu", ""),
    ("orchestrator.rollouts_per_example", "num_generations rollout.n group_size", ""),
    ("orchestrator.seq_len", "max_length max_prompt_length", "It limits prompt and completion together."),
    ("orchestrator.advantage_type", "scale_rewards norm_adv_by_std_in_grpo", "With drgrpo, none is scaled."),
    ("orchestrator.advantage_type", "advantage", ""),
    ("orchestrator.length_penalty", "overlong_buffer overlong_buffer_cfg", ""),
    ("orchestrator.sampling.max_tokens", "max_completion_length max_response_length response_length", ""),
    ("orchestrator.environment", "env", ""),
    (f"{_ARGS}.dataset_name", "train_files", ""),
    (f"{_ARGS}.eval_dataset_name", "val_files", ""),
    (f"{_ARGS}.prompt_column", "prompt_key", ""),
    (f"{_ARGS}.reward", "reward_funcs custom_reward_function", "It takes my_file.py:function."),
    (f"{_ARGS}.reward", "reward_weights", "A reward that is given as a table takes a weight."),
    ("orchestrator.environment.weight", "env_ratios", "Each environment has its own."),
    ("orchestrator.buffer.type", "online_difficulty_filtering filter_groups", "Choose online-difficulty."),
    ("orchestrator.buffer.max_age", "max_off_policy_steps", ""),
    ("orchestrator.buffer.easy_border", "easy_threshold", ""),
    ("orchestrator.buffer.hard_border", "hard_threshold", ""),
    ("orchestrator.client.max_concurrent", "max_inflight_rollouts", ""),
    (
        "orchestrator.client.base_url",
        "vllm_server_base_url vllm_server_host vllm_server_port client.host client.port",
        "It is the server's whole address.",
    ),
    ("orchestrator.eval", "val", ""),
    ("orchestrator.eval.interval", "eval_steps eval_strategy test_freq", ""),
    ("orchestrator.eval.num_examples", "val_max_samples", ""),
    ("orchestrator.eval.rollouts_per_example", "num_generations_eval val_kwargs.n", ""),
    ("orchestrator.eval.temperature", "val_kwargs.temperature eval.sampling.temperature", ""),
    ("orchestrator.eval.top_p", "val_kwargs.top_p eval.sampling.top_p", ""),
    ("orchestrator.eval.max_tokens", "eval.sampling.max_tokens", ""),
    ("inference.engine", "use_vllm vllm_mode rollout.name", ""),
    ("inference.tensor_parallel", "vllm_tensor_parallel_size tensor_model_parallel_size", ""),
    ("inference.max_model_len", "vllm_max_model_length", ""),
    ("inference.max_sequences", "max_num_seqs", ""),
    (None, "weights weight_broadcast", "Weights reach the server by themselves, so leave it out."),
    (None, "logging_steps log_completions", "Each step is logged, with its rollouts, so leave it out."),
    (
        None,
        "top_k min_p repetition_penalty",
        "Rollouts are drawn from the whole distribution, so leave it out.",
    ),
]


def hint(key: Key, known: Sequence[Key], show: Callable[[Key], str]) -> str:
    """A sentence to append to the message about `key`, or nothing. `show` writes a key for the user."""
    if found := other_name_hint(key, known, show):
        return found
    nearest = _nearest(key, known)
    return f" Did you mean {show(nearest)}?" if nearest else ""


def other_name_hint(key: Key, known: Sequence[Key], show: Callable[[Key], str]) -> str:
    """Only if another tool has such a key, or such a table."""
    by_name = {name: (ours, remark) for ours, names, remark in _OTHER_NAMES for name in names.split()}
    # The most exact first: val_kwargs.n before n, and model.lora.rank before model.lora.
    for end in range(len(key), 0, -1):
        if key[:end] in known:
            break
        for start in range(end):
            ours, remark = by_name.get(".".join(key[start:end]), (None, ""))
            if ours is None and remark:
                return f" {remark}"
            if ours is not None and (target := tuple(ours.split("."))) in known:
                return f" Here that is {show(target)}. {remark}".rstrip()
    return ""


def _nearest(key: Key, known: Sequence[Key]) -> Key | None:
    """A close name in the same table, else the same name in another, else a close one anywhere."""
    siblings = {other[-1]: other for other in known if other[:-1] == key[:-1]}
    everywhere = {".".join(other): other for other in known}

    def closest(name: str, choices: dict[str, Key], cutoff: float) -> Key | None:
        return next((choices[match] for match in difflib.get_close_matches(name, choices, 1, cutoff)), None)

    return (
        closest(key[-1], siblings, 0.75)
        or min((other for other in known if other[-1] == key[-1]), key=len, default=None)
        or closest(".".join(key), everywhere, 0.8)
        or closest(key[-1], siblings, 0.4)
        or closest(key[-1], {other[-1]: other for other in known}, 0.6)
    )
