"""The API's requests. Written by generate.py; do not edit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from typing_extensions import Required


class AliasMove(TypedDict, total=False):
    model: Required[str]


class AuditFilter(TypedDict, total=False):
    #: Such as `file.deleted`, or `file` for all that happened to files.
    action: str
    #: The id of the last item of the page before.
    after: str
    #: Unix seconds, excluded.
    end_time: int
    key_id: str
    #: At most 10,000.
    limit: int
    #: A project's id, or its name at the time.
    project: str
    #: Unix seconds, included.
    start_time: int
    target_id: str
    user_id: str


class ChatRequest(TypedDict, total=False):
    messages: Required[list[dict[str, Any]]]
    model: Required[str]


class CheckpointChanges(TypedDict, total=False):
    #: A pinned checkpoint goes to object storage, and stays for as long as its job.
    pinned: Required[bool]


class ClassificationRequest(TypedDict, total=False):
    #: A text or an image as a data URL, or a list of them.
    input: Required[Any]
    model: Required[str]


class ClusterChanges(TypedDict, total=False):
    #: Turning it off refuses new command jobs. Those that exist go on.
    allow_own_code: bool | None
    #: Projects, by id or name.
    grant: list[str]
    is_default: bool | None
    #: A reason stops new submissions, and `null` allows them again. No job fails.
    maintenance: str | None
    #: In any currency, from the start of today in UTC. `null` takes the price away.
    price_per_gpu_hour: float | None
    #: Nodes that failed a health check and may be used again at once.
    readmit_nodes: list[str]
    #: Their jobs that are already on the cluster run to their end.
    revoke: list[str]
    #: Every project that will have the cluster. It confirms that they may read one another's data there, and
    #: is needed to allow own code, and to grant a cluster that allows it.
    shared_by: list[str] | None


class CommandInput(TypedDict, total=False):
    file: str | None
    #: A path in one of the cluster's `readable_folders`.
    folder: str | None
    #: If it has not ended, this job waits for it.
    job: str | None
    #: Any base model, or a tuned model's own files.
    model: str | None
    #: Which of the job's outputs: by default `outputs` of a command, and `model` of a fine-tune.
    output: str | None
    #: The file is an archive, and the input is the folder that it is unpacked into.
    unpack: bool | None


class CompletionRequest(TypedDict, total=False):
    model: Required[str]
    #: A text, token ids, or a list of either.
    prompt: Required[Any]


class Compute(TypedDict, total=False):
    cluster: str | None
    cpus_per_node: int | None
    gpu_type: str | None
    #: 0 trains on CPU.
    gpus_per_node: int | None
    memory_gb: int | None
    nodes: int | None
    partition: str | None
    priority: str | None
    #: For each attempt.
    time_limit_minutes: int | None


class DeploymentSettings(TypedDict, total=False):
    compute: Compute | None
    idle_seconds: int | None
    max_replicas: int | None
    #: So many are kept running, idle or not.
    min_replicas: int | None
    #: To create one: any model that it is to serve.
    model: str | None
    #: To create one for a base model that classifies.
    serves: str | None
    #: Another replica starts when there are more requests under way than this for each.
    target_requests: int | None


class Distribution(TypedDict, total=False):
    #: One for each GPU unless given, and at least one.
    processes_per_node: int | None
    type: Required[str]


class ExpiresAfter(TypedDict, total=False):
    anchor: Required[str]
    seconds: Required[int]


class Hashes(TypedDict, total=False):
    sha256: Required[list[str]]


class HyperparameterChoices(TypedDict, total=False):
    activation_checkpointing: bool | None
    augment: bool | None
    batch_size: int | None
    #: For `dpo`.
    beta: float | None
    checkpoint_every_seconds: int | None
    checkpoint_every_steps: int | None
    #: Stop after this many evaluations without a lower validation loss, and keep the best weights.
    early_stopping_patience: int | None
    eval_every_steps: int | None
    learning_rate: float | None
    learning_rate_multiplier: float | None
    #: `false` trains all weights.
    lora: bool | LoraChoices | None
    max_length: int | None
    max_steps: int | None
    #: Examples in one pass.
    micro_batch_size: int | None
    n_epochs: int | None
    precision: str | None
    #: QLoRA: keep the base of a language model in four bits.
    quantization: str | None
    #: For pictures, in pixels.
    resolution: int | None
    #: This and the rest override what the memory estimate chose, which `preflight.plan` shows.
    strategy: str | None
    warmup_ratio: float | None
    weight_decay: float | None


class ImageRequest(TypedDict, total=False):
    model: Required[str]
    prompt: Required[str]


class JobChanges(TypedDict, total=False):
    name: str | None
    #: Counts at once in Tunery's queue, and in Slurm from the next attempt.
    priority: str | None


class LinkUse(TypedDict, total=False):
    #: For an account that an invitation creates.
    name: str | None
    password: str | None


class LoraChoices(TypedDict, total=False):
    alpha: float | None
    dropout: float | None
    rank: int | None


class Mapping(TypedDict, total=False):
    #: For each field of the layout, the column or nested path that holds it: `answers.text[0]`.
    columns: dict[str, str]
    #: The one character between a table's cells.
    delimiter: str | None
    #: A text encoding's name, such as `utf-8`, `windows-1251` or `shift_jis`.
    encoding: str | None
    #: Where an image's file name holds its label: `{label}_*` for `Bengal_12.jpg`.
    file_pattern: str | None
    #: The part of an archive to read: a folder, a file, or a split such as `train`. `*` is all of it.
    folder: str | None
    #: The syntax of a text file.
    format: str | None
    #: Whether a table has a header row. Without one, its columns are `column_1`, `column_2`, …
    header: bool | None
    #: Needed only where `columns` does not imply it.
    layout: str | None
    #: The key of the list of records, in a JSON file that is one object.
    records: str | None
    #: The sheet of a workbook.
    sheet: str | None


class Method(TypedDict, total=False):
    dpo: MethodSettings | None
    image_classification: MethodSettings | None
    pretraining: MethodSettings | None
    supervised: MethodSettings | None
    text_classification: MethodSettings | None
    text_to_image: MethodSettings | None
    type: Required[str]


class MethodSettings(TypedDict, total=False):
    hyperparameters: HyperparameterChoices | None


class MlflowSettings(TypedDict, total=False):
    #: Made if it is missing. By default the job's own `experiment`, or else `tunery`.
    experiment: str | None
    #: The name of a project secret that lists the server among its `hosts`. It is sent as the bearer token.
    secret: str | None
    #: The tracking server's address, as in `MLFLOW_TRACKING_URI`.
    url: Required[str]
    #: With this, the secret is sent as that user's password instead.
    username: str | None


class NewAdapter(TypedDict, total=False):
    #: By default, the one that `adapter_config.json` names.
    base_model: str | None
    cluster: str | None
    #: The ids of files uploaded as `user_data`: `adapter_config.json` and `adapter_model.safetensors`, and
    #: the tokenizer's files if they differ from the base's.
    files: Required[list[str]]
    #: For an adapter that was trained on a quantized base.
    quantization: str | None
    suffix: str | None


class NewAlias(TypedDict, total=False):
    model: Required[str]
    #: Two words and a colon, such as `support:prod`.
    name: Required[str]


class NewApiKey(TypedDict, total=False):
    #: Unix seconds. If absent, the key lasts as long as its maker may grant.
    expires_at: int | None
    instance_admin: bool
    name: Required[str]
    #: An id or a name. The caller's project if absent.
    project_id: str | None
    #: If absent, `member`; for a viewer, `viewer`; for an instance admin's key, `owner`.
    role: str | None


class NewCluster(TypedDict, total=False):
    is_default: bool
    name: Required[str]
    #: The projects that may use it, by id or name. `default` unless given.
    projects: list[str] | None


class NewCommand(TypedDict, total=False):
    #: The id of a workspace's snapshot, or of a file that is an archive.
    code: str | None
    #: Run by bash, in the code's folder. `${{inputs.x}}` and `${{outputs.y}}` become paths.
    command: Required[str]
    compute: Compute | None
    #: Without it, each node runs the command once.
    distribution: Distribution | None
    #: End once the environment is built.
    dry_run: bool | None
    #: Environment variables. Their values may hold placeholders too.
    env: dict[str, str] | None
    #: A name, `name@version` or an id. The built-in `runtime` unless given.
    environment: str | None
    experiment: str | None
    inputs: dict[str, CommandInput] | None
    #: MLflow servers that its settings and metrics are copied to.
    integrations: list[NewIntegration] | None
    metadata: dict[str, str] | None
    name: str | None
    #: Folders to collect, besides `./outputs`.
    outputs: list[str] | None
    #: More variables, each with the name of the project secret that is its value. They are masked in logs.
    secrets: dict[str, str] | None
    #: After so long with no output and no call to `tunery.job`, the attempt counts as hung, and is tried
    #: again.
    stall_minutes: int | None


class NewEnvironment(TypedDict, total=False):
    #: The text of an `environment.yml`.
    conda: str | None
    #: Requirements to add to the built-in runtime.
    extra_packages: list[str] | None
    #: `docker://…`, or the path of an image in one of the cluster's `readable_folders`.
    image: str | None
    name: Required[str]
    #: The text of a `pyproject.toml`.
    pyproject: str | None
    #: Such as `3.11`. For `requirements` and `pyproject`.
    python: str | None
    #: The text of a `requirements.txt`.
    requirements: str | None


class NewFineTune(TypedDict, total=False):
    compute: Compute | None
    #: End after preparation, with the job's `preflight` filled in.
    dry_run: bool | None
    #: For a dry run: it is in no list of jobs, sends no webhook, and is deleted an hour after it ends.
    ephemeral: bool | None
    experiment: str | None
    #: The id of another job's checkpoint. The new job goes on from that step, with that job's optimizer
    #: state, data order and settings.
    from_checkpoint: str | None
    #: Without a validation file, set part of the training file aside. On unless `false`.
    hold_out: bool | None
    #: The older place for `method.<type>.hyperparameters`.
    hyperparameters: HyperparameterChoices | None
    #: MLflow servers that its settings and metrics are copied to.
    integrations: list[NewIntegration] | None
    #: Also leave the base and the adapter as one model, under `merged/`.
    merge_weights: bool | None
    metadata: dict[str, str] | None
    method: Method | None
    #: A Hugging Face model id with an optional `@revision`, a bucket prefix, a folder on the cluster, or a
    #: tuned model, checkpoint or alias whose weights to start from.
    model: Required[str]
    #: For people to know it by.
    name: str | None
    #: Answered by the model before and after tuning, as the job's `samples`.
    sample_prompts: list[str] | None
    seed: int | None
    #: Train on the valid records of a file that also has invalid ones.
    skip_invalid_records: bool | None
    #: Becomes part of the tuned model's name.
    suffix: str | None
    training_file: Required[str]
    validation_file: str | None


class NewImport(TypedDict, total=False):
    filename: str | None
    huggingface: NewImportHuggingface | None
    #: `fine-tune` unless given.
    purpose: str | None
    #: The name of a project secret, sent as the bearer token. It must list the host of `url` among its
    #: `hosts`.
    secret: str | None
    #: An `https://` address, or an `s3://`, `gs://` or `az://` object or prefix that the operator has listed.
    url: str | None


class NewImportHuggingface(TypedDict, total=False):
    #: Such as `openai/gsm8k`.
    dataset: Required[str]
    #: The start of the paths to take, such as `main/test`. Needed when there are several training sets.
    path: str | None
    #: `main` unless given.
    revision: str | None


class NewIntegration(TypedDict, total=False):
    mlflow: Required[MlflowSettings]
    type: Required[str]


class NewInvitation(TypedDict, total=False):
    email: Required[str]
    #: Seconds: 7 days if absent, and at most 30.
    expires_in: int | None
    role: str


class NewMember(TypedDict, total=False):
    role: str
    #: A user's id, or their address if that is verified.
    user: Required[str]


class NewProject(TypedDict, total=False):
    name: Required[str]


class NewSecret(TypedDict, total=False):
    #: The only hosts that it may be sent to, each as `HOST` or `HOST:PORT`. Without any, it is for the
    #: Hugging Face hub and for jobs' environments.
    hosts: list[str] | None
    name: Required[str]
    value: Required[str]


class NewUpload(TypedDict, total=False):
    bytes: Required[int]
    #: Answer with a presigned URL for each part, to PUT straight to S3.
    direct: bool
    expires_after: ExpiresAfter | None
    filename: Required[str]
    #: Not used: a file is judged by its content.
    mime_type: str | None
    #: The size of a direct upload's parts: 64 MiB unless given, and at least 5 MiB.
    part_bytes: int | None
    purpose: Required[str]


class NewUser(TypedDict, total=False):
    email: Required[str]
    instance_admin: bool
    name: str | None


class NewWebhookEndpoint(TypedDict, total=False):
    event_types: Required[list[str]]
    format: str | None
    name: Required[str]
    url: Required[str]


class NewWebhookTest(TypedDict, total=False):
    event_type: Required[str]


class PasswordChange(TypedDict, total=False):
    #: Left out by a user who has none yet.
    current_password: str | None
    new_password: Required[str]


class PasswordSignIn(TypedDict, total=False):
    email: Required[str]
    password: Required[str]


class Profile(TypedDict, total=False):
    name: Required[str]


class QuotaChanges(TypedDict, total=False):
    gpu_hours_per_month: float | None
    max_gpus: int | None
    max_priority: str | None
    max_stored_bytes: int | None
    model_requests_per_minute: int | None
    #: For each of its keys. `null` goes back to the service's setting.
    requests_per_minute: int | None


class RateChanges(TypedDict, total=False):
    model_requests_per_minute: int | None
    requests_per_minute: int | None


class Refresh(TypedDict, total=False):
    #: A browser leaves it out, and sends its cookie.
    refresh_token: str | None


class Resumption(TypedDict, total=False):
    #: What is given replaces the job's own. On another cluster, only `nodes` and `gpus_per_node` carry over.
    compute: Compute | None


class RoleChange(TypedDict, total=False):
    role: Required[str]


Rollback = TypedDict("Rollback", {"from": "str | None"}, total=False)


class Rotation(TypedDict, total=False):
    #: For how long earlier tokens still work: a day if absent, at most 30. With 0 they end at once.
    overlap_seconds: int | None


class SecretRotation(TypedDict, total=False):
    #: Until then, each delivery carries both signatures.
    keep_old_secret_active_for_24_hours: bool | None


class SnapshotFile(TypedDict, total=False):
    bytes: Required[int]
    executable: bool
    path: Required[str]
    sha256: Required[str]


class SnapshotFiles(TypedDict, total=False):
    files: Required[list[SnapshotFile]]


class UploadCompletion(TypedDict, total=False):
    #: Of the whole file, in hexadecimal.
    md5: str | None
    #: In order. For a direct upload, the `ETag` that S3 gave for each part.
    part_ids: Required[list[str]]


class UsageFilter(TypedDict, total=False):
    #: The id of the last item of the page before.
    after: str
    #: By id or name.
    cluster: str
    #: Included. Today unless given.
    end_date: str
    #: Any of day, project, user, cluster and model, set apart by commas. `day` unless given; empty for one
    #: total.
    group_by: str
    #: At most 10,000.
    limit: int
    model: str
    #: By id or name.
    project: str
    #: Such as 2026-01-01, in UTC. The first of `end_date`'s month unless given.
    start_date: str
    #: By id or email address.
    user: str


class UserChanges(TypedDict, total=False):
    #: Disabling ends the user's sessions, keys and links for good. Their jobs go on.
    disabled: bool | None
    email: str | None
    #: Disable the user even if that leaves a project without an owner.
    force: bool
    instance_admin: bool | None
    name: str | None
    #: Forgets the password and the identity provider's account, and ends the sessions and keys.
    reset_sign_in: bool


class WebhookEndpointChanges(TypedDict, total=False):
    enabled: bool | None
    event_types: list[str] | None
    format: str | None
    name: str | None
    url: str | None
