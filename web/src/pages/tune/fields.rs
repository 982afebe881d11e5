//! The form's plain fields. Each is named by its path in the request, with `hyperparameters` at the top.

use tunery_protocol::fine_tune::MethodType;
use tunery_service::jobs::hyperparameters::Choices;

pub enum Kind {
    Text,
    Whole,
    Number,
    /// JSON values with their names.
    Choice(&'static [(&'static str, &'static str)]),
    Check,
    Json,
}
use Kind::*;

pub struct Field {
    pub name: &'static str,
    pub label: &'static str,
    pub kind: Kind,
    pub help: &'static str,
    /// What leaving it empty means, where no number says that.
    pub placeholder: &'static str,
}

impl Field {
    pub fn applies(&self, method: MethodType) -> bool {
        self.name.strip_prefix("hyperparameters.").is_none_or(|name| Choices::applies(name, method))
    }
}

macro_rules! fields {
    ($($group:ident: $($name:literal, $label:literal, $kind:expr, $placeholder:literal, $help:literal;)+)+) => {$(
        pub const $group: &[Field] =
            &[$(Field { name: $name, label: $label, kind: $kind, help: $help, placeholder: $placeholder }),+];
    )+};
}

const SWITCH: Kind = Choice(&[("true", "On"), ("false", "Off")]);

fields! {
    DATA:
    "hold_out", "Hold records out for validation", Check, "", "Where there is no validation set, and enough records";
    "skip_invalid_records", "Skip invalid records", Check, "", "Otherwise one of them stops the job";

    COMMON:
    "hyperparameters.n_epochs", "Epochs", Whole, "", "Passes over the data";
    "hyperparameters.max_steps", "Steps", Whole, "By epochs", "In place of epochs; 0 only evaluates";
    "hyperparameters.learning_rate", "Learning rate", Number, "", "The peak, after the warm-up";
    "hyperparameters.batch_size", "Batch size", Whole, "", "Examples a step, over all GPUs";
    "hyperparameters.max_length", "Longest sequence", Whole, "", "In tokens";
    "hyperparameters.beta", "Beta", Number, "", "Higher stays nearer the base";
    "hyperparameters.resolution", "Resolution", Whole, "The model's own", "In pixels";
    "hyperparameters.augment", "Augmentation", SWITCH, "Off", "Varies each picture at random";

    ADAPTER:
    "hyperparameters.lora.rank", "LoRA rank", Whole, "", "Higher can learn more";
    "hyperparameters.lora.alpha", "LoRA alpha", Number, "", "Scales the adapter";
    "hyperparameters.lora.dropout", "LoRA dropout", Number, "", "From 0 to below 1";
    "hyperparameters.quantization", "Quantization", Choice(&[("\"nf4\"", "nf4 (QLoRA)")]), "None",
        "A smaller base in memory";
    "merge_weights", "Also save the base and the adapter as one model", Check, "", "";

    RARE:
    "hyperparameters.learning_rate_multiplier", "Rate multiplier", Number, "", "Scales the default rate";
    "hyperparameters.warmup_ratio", "Warm-up", Number, "", "The share of steps in which the rate rises";
    "hyperparameters.weight_decay", "Weight decay", Number, "", "AdamW's";
    "hyperparameters.eval_every_steps", "Validate every (steps)", Whole, "By epochs", "Scores the whole validation set";
    "hyperparameters.early_stopping_patience", "Early stopping", Whole, "Off",
        "After so many validations without a lower loss";
    "hyperparameters.checkpoint_every_steps", "Checkpoint every (steps)", Whole, "By time", "Beside those by time";
    "hyperparameters.checkpoint_every_seconds", "Checkpoint every (seconds)", Whole, "",
        "The most work that a crash can cost";
    "hyperparameters.strategy", "Strategy", Choice(&[("\"ddp\"", "DDP"), ("\"fsdp\"", "FSDP")]), "Automatic",
        "FSDP shards the model over the GPUs";
    "hyperparameters.activation_checkpointing", "Activation checkpointing", SWITCH, "Automatic",
        "Less memory, more time";
    "hyperparameters.micro_batch_size", "Micro-batch size", Whole, "Automatic", "Examples in one pass";
    "hyperparameters.precision", "Precision", Choice(&[("\"bf16\"", "bf16"), ("\"fp32\"", "fp32")]), "Automatic",
        "bf16 where the hardware has it";

    SIZE:
    "compute.nodes", "Nodes", Whole, "1", "";
    "compute.gpus_per_node", "GPUs per node", Whole, "", "0 trains on CPUs";

    LIMITS:
    "compute.cpus_per_node", "CPUs per node", Whole, "Automatic", "";
    "compute.memory_gb", "Memory per node (GB)", Whole, "Automatic", "";
    "compute.time_limit_minutes", "Time limit (minutes)", Whole, "Automatic", "For each attempt; the job then goes on";

    LABELS:
    "name", "Name", Text, "", "For people to know the job by";
    "experiment", "Experiment", Text, "", "Groups jobs, to compare them";
    "suffix", "Suffix", Text, "", "Part of the tuned model's name";
    "seed", "Seed", Whole, "Random", "Fixes the order and the hold-out";

    EXTRAS:
    "from_checkpoint", "Go on from checkpoint", Text, "ftckpt_…", "Of a job with the same model and dataset";
    "metadata", "Metadata", Json, "{\"team\": \"support\"}", "A JSON object of texts";
    "integrations", "Integrations", Json, "[{\"type\": \"mlflow\", \"mlflow\": {\"url\": \"…\"}}]",
        "A JSON list of MLflow servers to copy the job's record to";
}
