"""Every option of `TrainingArguments` is exact, is refused before training, or touches neither loss nor data."""

import dataclasses
import os

import accelerate
import torch
import torch.distributed as dist
import torch.nn.functional as F
import toys
import transformers
from integrations import heads, kit

import wholebatch as wb
from wholebatch.integrations.transformers import Trainer

FIELDS = {field.name: field for field in dataclasses.fields(transformers.TrainingArguments)}
ACCELERATOR = {field.name for field in dataclasses.fields(transformers.trainer_pt_utils.AcceleratorConfig)}
STRATEGIES = FIELDS["train_sampling_strategy"].metadata["choices"]

EXACT = [
    *({"train_sampling_strategy": strategy, "seed": 1, "data_seed": 2} for strategy in STRATEGIES),
    {"train_sampling_strategy": "group_by_length", "length_column_name": "size", "per_device_train_batch_size": 1},
    {"train_sampling_strategy": "random", "accelerator_config": {"use_seedable_sampler": False}},
    {"dataloader_drop_last": True},
    {"dataloader_drop_last": True, "accelerator_config": {"dispatch_batches": True}},
    {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "dataloader_in_order": False},
    {"accelerator_config": {"split_batches": True}},
    {"accelerator_config": {"split_batches": True, "dispatch_batches": True}},
    {"accelerator_config": {"even_batches": False, "non_blocking": True}},
    {"accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 3, "sync_each_batch": True}}}
    | {"gradient_accumulation_steps": 1},
    {"label_smoothing_factor": 0.2, "average_tokens_across_devices": False},
    {"auto_find_batch_size": True, "use_cache": True, "remove_unused_columns": False, "label_names": ["labels"]},
    {"ddp_static_graph": True, "ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False},
    {"eval_on_start": True, "eval_strategy": "epoch", "include_num_input_tokens_seen": "all"},
]
if os.environ.get("WHOLEBATCH_SWEEP"):
    EXACT += [{"torch_compile": True, "torch_compile_backend": "aot_eager"}]

REFUSED = [
    ({"optim": "lomo"}, "another optimizer"),
    ({"optim": "adalomo"}, "another optimizer"),
    ({"optim": "galore_adamw_layerwise", "optim_target_modules": "all-linear"}, "another optimizer"),
    ({"accelerator_config": {"dispatch_batches": True}, "train_sampling_strategy": "batch_rebalance"}, "already split"),
    *(({"parallelism_config": {f"{kind}_size": 2}}, "parallelism") for kind in ("tp", "cp")),
]

# Other tests of this folder train with these.
TESTED_APART = """
    activation_checkpointing activation_checkpointing_kwargs bf16 deepspeed fsdp fsdp_config gradient_checkpointing
    gradient_checkpointing_kwargs max_steps neftune_noise_alpha num_train_epochs per_device_eval_batch_size
    prediction_loss_only resume_from_checkpoint use_configured_state
"""
# They choose types and kernels for the model's own computation, which the step calls as it finds it.
KERNELS = """
    bf16_full_eval fp16 fp16_full_eval full_determinism liger_kernel_config tf32 torch_compile torch_compile_backend
    torch_compile_mode use_cpu use_liger_kernel
"""
# They act once the gradient is complete, or on logs, files, predictions and transport.
UNRELATED = """
    adam_beta1 adam_beta2 adam_epsilon batch_eval_metrics dataloader_multiprocessing_context dataloader_pin_memory
    dataloader_prefetch_factor ddp_backend ddp_bucket_cap_mb ddp_timeout debug disable_tqdm do_eval do_predict do_train
    enable_jit_checkpoint eval_accumulation_steps eval_delay eval_do_concat_batches eval_steps eval_use_gather_object
    greater_is_better hub_always_push hub_model_id hub_private_repo hub_revision hub_strategy hub_token ignore_data_skip
    include_for_metrics learning_rate load_best_model_at_end local_rank log_level log_level_replica log_on_each_node
    logging_dir logging_first_step logging_nan_inf_filter logging_steps logging_strategy lr_scheduler_kwargs
    lr_scheduler_type max_grad_norm metric_for_best_model optim_args output_dir project push_to_hub report_to
    restore_callback_states_from_checkpoint run_name save_on_each_node save_only_model save_steps save_strategy
    save_total_limit skip_memory_metrics torch_empty_cache_steps trackio_bucket_id trackio_space_id
    trackio_static_space_id warmup_ratio warmup_steps weight_decay
"""


def test_every_option_is_classified():
    cases = [*EXACT, *(changes for changes, _ in REFUSED)]
    tried = {name for case in cases for name in [*case, *case.get("accelerator_config", ())]}
    assert (FIELDS.keys() | ACCELERATOR) - tried - set((TESTED_APART + KERNELS + UNRELATED).split()) == set()


def installed(changes):
    return changes.keys() <= FIELDS.keys() and changes.get("train_sampling_strategy", "random") in STRATEGIES


class Watched(Trainer):
    """Notes each step's rows. Like dropout on a CPU, it draws as many numbers as it has tokens."""

    def training_step(self, model, inputs, *args):
        torch.rand(inputs["input_ids"].numel() + 1000 * toys.place()[0])
        self.seen += [(self.state.global_step, row[row != 0].tolist()) for row in inputs["input_ids"]]
        return super().training_step(model, inputs, *args)


def trained(changes, rows, **options):
    trainer = Watched(heads.classifier(), kit.arguments(**changes), heads.collate, rows, rows, **options)
    trainer.seen = []
    twin, states, _ = kit.train(trainer)
    everyone = [None] * toys.place()[1]
    dist.all_gather_object(everyone, trainer.seen)
    by_ids = {tuple(row["input_ids"]): row for row in rows}
    seen = [item for theirs in everyone for item in theirs]
    return twin, states, [[by_ids[tuple(ids)] for at, ids in seen if at == step] for step in range(len(states))]


def exact():
    rows = heads.rows("class")
    for changes in filter(installed, EXACT):

        def loss(model, rows, smoothing=changes.get("label_smoothing_factor", 0)):  # noqa: B008
            batch = heads.collate(rows)
            return F.cross_entropy(model(**batch).logits, batch["labels"], label_smoothing=smoothing)

        try:
            twin, states, batches = trained(changes, rows)
            kit.assert_exact(twin, states, batches, loss)
            size = 3 * changes.get("per_device_train_batch_size", 2)
            size *= 1 if changes.get("accelerator_config", {}).get("split_batches") else 2
            kept = 16 if changes.get("dataloader_drop_last") else len(rows)
            assert list(map(len, batches)) == list(map(len, kit.global_batches(range(kept), size, epochs=2)))
            for epoch in kit.global_batches(batches, len(batches) // 2):
                assert len({id(row) for batch in epoch for row in batch}) == kept
        except Exception as error:
            raise AssertionError(changes) from error


def test_options_are_exact_and_every_epoch_has_each_row_once():
    kit.run(2, exact)


def refused():
    for changes, fix in REFUSED:
        if installed(changes):
            changes = dict(changes)
            sizes = changes.pop("parallelism_config", None)
            trainer = Trainer(heads.classifier(), kit.arguments(**changes), heads.collate, heads.rows("class"))
            # Accelerate builds its device mesh only for accelerators.
            trainer.accelerator.state.parallelism_config = sizes and accelerate.ParallelismConfig(**sizes)
            kit.assert_refuses(trainer, fix)
    objective = wb.losses.causal_lm()
    for changes, options in (({"label_smoothing_factor": 0.1}, {}), ({}, {"compute_loss_func": F.cross_entropy})):
        made = Trainer(heads.llama(), kit.arguments(**changes), None, [], objective=objective, **options)
        kit.assert_refuses(made, "into the objective")
    made = Trainer(heads.t5(), kit.arguments(neftune_noise_alpha=5), heads.collate, heads.rows("text"))
    kit.assert_refuses(made, "Leave out neftune_noise_alpha")


def test_other_options_are_refused_before_training():
    kit.run(2, refused)


def noisy():
    for build, target in (heads.HEADS["classification"], heads.HEADS["causal"]):
        arguments = kit.arguments(neftune_noise_alpha=5, per_device_train_batch_size=1, gradient_accumulation_steps=6)
        rows = heads.rows(target, 12)
        kit.assert_whole_batch_noise(Trainer(build(), arguments, heads.collate, rows), rows)


def test_neftune_has_the_noise_of_one_pass_over_the_whole_batch():
    kit.run(2, noisy)


def short_of_memory():
    def limit(module, args):
        if torch.is_grad_enabled() and len(args[0]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    rows, model = heads.rows("class"), heads.classifier()
    model.get_input_embeddings().register_forward_pre_hook(limit)
    arguments = kit.arguments(auto_find_batch_size=True, per_device_train_batch_size=4, num_train_epochs=1)
    trainer = Trainer(model, arguments, heads.collate, rows)
    kit.assert_trains_exactly(trainer, rows, heads.loss, twin=heads.classifier())


def test_finding_a_batch_size_keeps_the_global_batch():
    kit.run(1, short_of_memory)
