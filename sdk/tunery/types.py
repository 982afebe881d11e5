"""The API's answers. Written by generate.py; do not edit."""

from __future__ import annotations

from typing import Any

from tunery._resource import Resource


class Answer(Resource):
    #: False if the mapping is only a model, with a word in capitals, such as `COLUMN`, or a pattern to adapt.
    complete: bool
    #: Whole: it repeats what still holds of the mapping that the file was read with.
    mapping: Mapping


class ApiKey(Resource):
    created_at: int
    expires_at: int | None
    #: The key's last characters.
    hint: str
    id: str
    instance_admin: bool
    #: To the minute.
    last_used_at: int | None
    name: str
    object: str
    project_id: str
    role: str
    #: The user for whom it acts. It never has more than that user has now.
    user_id: str | None
    #: The key itself, given once, when it is created.
    value: str | None


class Artifact(Resource):
    bytes: int
    path: str
    sha256: str


class Attempt(Resource):
    cause: str | None
    cluster: str
    created_at: int
    ended_at: int | None
    gpu_hours: float
    gpus: int
    id: str
    kind: str
    last_step: int | None
    message: str | None
    nodes: list[str]
    number: int
    object: str
    outcome: str | None
    #: When it freed them.
    released_at: int | None
    resumed_from_step: int | None
    script: str | None
    slurm_job_id: str | None
    #: When its nodes were allocated and up.
    started_at: int | None
    state: str
    submitted_at: int | None


class AuditEvent(Resource):
    #: Such as `file.deleted`.
    action: str
    actor: str
    #: The client's IP address.
    address: str | None
    created_at: int
    details: dict[str, Any]
    id: str
    key_id: str | None
    key_name: str | None
    object: str
    #: Null for what no project owns.
    project_id: str | None
    project_name: str | None
    #: The answer's `x-request-id`, which the log also carries.
    request_id: str | None
    target_id: str
    user_id: str | None


class Capabilities(Resource):
    capacity: Capacity | None
    default_gpus_per_node: int | None
    max_gpus_per_node: int | None
    #: The largest adapter that its engine for language models takes, if there is a limit.
    max_lora_rank: int | None
    max_nodes: int | None
    #: Whether only the newest, best and pinned checkpoints leave the cluster.
    rations_uploads: bool | None
    readable_folders: list[str] | None
    #: Whether a command may bring a container image.
    runs_images: bool | None
    #: Where jobs may go. If there are none, jobs may name any partition.
    shapes: list[Shape] | None
    #: Whether attempts use the same GPUs, with no scheduler to keep them apart.
    shares_gpus: bool | None


class Capacity(Resource):
    gpus: int | None
    jobs: int | None
    #: How long a job trains before a higher priority may suspend it.
    min_run_seconds: int | None


class Checkpoint(Resource):
    created_at: int
    #: Each can be downloaded once the checkpoint is stored. Sample pictures are under `samples/`.
    files: list[Artifact]
    #: Works as `model`, in a chat completion or in a new job.
    fine_tuned_model_checkpoint: str | None
    fine_tuning_job_id: str
    id: str
    metrics: dict[str, Any]
    object: str
    pinned: bool
    step_number: int
    #: Whether it is in object storage, and not only on the cluster.
    stored: bool


class Cluster(Resource):
    #: Whether this caller may run command jobs on it.
    allows_own_code: bool
    #: As its worker last reported them.
    capabilities: Capabilities | None
    #: Nodes that failed a health check, and are avoided for now.
    excluded_nodes: list[ExcludedNode]
    free_gpus: int
    gpus: int
    id: str
    is_default: bool
    #: Whether `tuneryd up` runs it. It is then open to every project, and needs no token.
    is_embedded: bool
    #: The worker's last contact.
    last_seen_at: int | None
    name: str
    nodes: list[Node]
    object: str
    partitions: list[Partition]
    price_per_gpu_hour: float | None
    #: The projects that it is granted to. Shown to instance admins.
    projects: list[str] | None
    queued_jobs: int
    running_jobs: int
    status: str
    #: Why it takes no new work, if it does not.
    status_detail: str | None
    #: For its worker. Given once, when it is registered.
    token: str | None


class ClusterToken(Resource):
    cluster_id: str
    object: str
    previous_expires_at: int
    #: Given this once.
    token: str


class ColumnSample(Resource):
    column: str
    examples: list[str]


class CommandInput(Resource):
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


class Curve(Resource):
    #: How many numbers the points stand for.
    count: int
    gpu: int | None
    #: Each bucket's mean, which is what to smooth. Null if `points` left nothing out.
    means: CurveLine | None
    name: str
    #: For system metrics: an index into the attempt's `nodes`.
    node: int | None
    #: The first of each bucket.
    not_finite: list[CurveFault]
    #: The first, the last, and the lowest and highest of each bucket, as they were reported.
    points: CurveLine


class CurveFault(Resource):
    x: float
    #: JSON has no numbers for these.
    y: str


class CurveLine(Resource):
    #: Steps, or for system metrics Unix seconds.
    x: list[float]
    y: list[float]


class Deleted(Resource):
    deleted: bool
    id: str
    object: str


class DeliveryAttempt(Resource):
    created_at: int
    #: Why there was no answer.
    error: str | None
    milliseconds: int
    #: The first 1,024 bytes of the answer.
    response: str | None
    status_code: int | None


class DeployedReplica(Resource):
    #: What it is waiting for, until it is ready.
    detail: str | None
    gpus: int
    #: That of its attempt.
    id: str
    #: Whether it is finishing its requests, and takes no more.
    is_stopping: bool
    nodes: list[str]
    #: Whether it is taking requests.
    ready: bool
    slurm_job_id: str | None
    state: str


class Deployment(Resource):
    cluster: str
    #: Of each replica. Null until it is set, and then a replica gets the cluster's usual.
    compute: Resources | None
    created_at: int
    gpu_hours: float
    id: str
    idle_seconds: int
    #: Why the last replica could not be started.
    last_error: str | None
    last_used_at: int | None
    max_replicas: int
    min_replicas: int
    model: str
    model_revision: str
    object: str
    quantization: str | None
    #: Those that have not ended.
    replicas: list[DeployedReplica]
    requests_under_way: int
    serves: str
    target_requests: int


class DirectPart(Resource):
    bytes: int
    offset: int
    url: str


class Distribution(Resource):
    #: One for each GPU unless given, and at least one.
    processes_per_node: int | None
    type: str


class Environment(Resource):
    #: The last on each cluster, without its log.
    builds: list[EnvironmentBuild]
    #: The text of an `environment.yml`.
    conda: str | None
    created_at: int
    #: Requirements to add to the built-in runtime.
    extra_packages: list[str] | None
    id: str
    #: `docker://…`, or the path of an image on the cluster.
    image: str | None
    name: str
    object: str
    #: The text of a `pyproject.toml`.
    pyproject: str | None
    #: Such as `3.11`. For `requirements` and `pyproject`.
    python: str | None
    #: The text of a `requirements.txt`.
    requirements: str | None
    version: int


class EnvironmentBuild(Resource):
    cluster: str
    finished_at: int
    #: The job that it was built for.
    job_id: str
    log: str | None
    status: str


class ExcludedNode(Resource):
    name: str
    reason: str
    until: int


class File(Resource):
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    id: str
    object: str
    purpose: str
    #: Null until the bytes of an import or a multi-part upload have arrived.
    sha256: str | None
    status: str
    status_details: str | None


class FileReport(Resource):
    #: Mappings that would settle `question`. Others may too.
    answers: list[Answer] | None
    #: The number of different labels.
    classes: int | None
    #: The columns or keys found.
    columns: list[str] | None
    #: From the outside in: `["gzip", "tar", "csv"]`.
    containers: list[str] | None
    #: Different prompts, texts or images among the canonical records.
    distinct_prompts: int | None
    #: Valid records that repeat an earlier one.
    duplicates: int | None
    #: Of a text file.
    encoding: str | None
    #: For each field of the layout, the column that was read; in the form of a mapping's `columns`.
    fields: dict[str, str] | None
    file_id: str
    #: Where images' paths held their labels, in the form of a mapping's `file_pattern`.
    file_pattern: str | None
    #: The 1,000 commonest labels, commonest first.
    labels: list[LabelCount] | None
    #: Null when the file could not be understood; `question` or `problems` then says why.
    layout: str | None
    lengths: Lengths | None
    #: What the file was read with.
    mapping: Mapping | None
    object: str
    #: How many records of `validation_file` are also in this one, if that was asked.
    overlap: int | None
    #: All problems, by code.
    problem_counts: dict[str, int] | None
    #: The first 20 problems of each code, in the order found.
    problems: list[Problem] | None
    #: What the user must settle, with a mapping, before the file can be read.
    question: str | None
    records: int | None
    #: What the columns hold, to choose among them by.
    samples: list[ColumnSample] | None
    #: Valid records whose answer is marked as one to avoid. They are left out of the canonical records.
    undesirable_records: int | None
    #: Records without an error, undesirable ones included.
    valid_records: int | None


class Hashes(Resource):
    sha256: list[str]


class HyperparameterChoices(Resource):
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


class Integration(Resource):
    #: Why the last try failed. It is tried again, and a success clears this.
    last_error: str | None
    mlflow: MlflowSettings
    run_id: str | None
    #: The run's page on the server.
    run_url: str | None
    #: `finished` once the server has everything, the job's end included.
    status: str
    type: str


class Interruption(Resource):
    at: int
    attempt: int
    cause: str | None
    #: Null until the next attempt is submitted.
    lost_steps: int | None
    message: str | None
    outcome: str


class Invitation(Resource):
    created_at: int
    email: str
    expires_at: int
    id: str
    #: The user who made it.
    invited_by: str | None
    #: Given once, when the invitation is created.
    link: str | None
    object: str
    role: str


class Job(Resource):
    code: str | None
    command: str | None
    compute: JobCompute
    created_at: int
    distribution: Distribution | None
    dry_run: bool
    env: dict[str, str] | None
    #: `name@version`, or `runtime`.
    environment: str | None
    ephemeral: bool | None
    error: JobError | None
    experiment: str | None
    fine_tuned_model: str | None
    finished_at: int | None
    from_checkpoint: str | None
    #: Allocated time alone, over all attempts.
    gpu_hours: float
    hold_out: bool | None
    hyperparameters: HyperparameterChoices | None
    id: str
    inputs: dict[str, CommandInput] | None
    integrations: list[Integration]
    kind: str
    merge_weights: bool | None
    metadata: dict[str, str] | None
    #: With every default resolved, once the training file has been read.
    method: Method | None
    model: str | None
    #: The commit of the base model that the job is pinned to.
    model_revision: str | None
    name: str | None
    object: str
    #: The project's id.
    organization_id: str
    outputs: list[str] | None
    #: What preparation found. Of a fine-tune: token counts, the records that were cut or dropped, steps,
    #: memory and GPU-hours. Of any dry run: the batch script, and Slurm's answer to it.
    preflight: dict[str, Any] | None
    #: While it waits for its turn in Tunery's own queue: 1 is next.
    queue_position: int | None
    result_files: list[str] | None
    sample_prompts: list[str] | None
    #: Filled in when the job succeeds.
    samples: list[Sample] | None
    #: Each variable, and the name of its secret.
    secrets: dict[str, str] | None
    seed: int | None
    skip_invalid_records: bool | None
    stall_minutes: int | None
    status: str
    #: What the job is doing or waiting for.
    status_detail: str
    suffix: str | None
    trained_tokens: int | None
    training_file: str | None
    #: Who started it. Null for a key that belongs to no user.
    user_id: str | None
    validation_file: str | None


class JobArtifact(Resource):
    bytes: int
    #: The path again, as the paging cursor.
    id: str
    object: str
    path: str
    sha256: str


class JobCompute(Resource):
    cluster: str
    cpus_per_node: int | None
    gpu_type: str | None
    gpus_per_node: int | None
    memory_gb: int | None
    nodes: int
    partition: str | None
    priority: str
    time_limit_minutes: int | None


class JobCurves(Resource):
    data: list[Curve]
    last_id: str
    #: For system metrics: how many nodes have reported any of what was asked for, whatever `node` is.
    nodes: int
    object: str
    #: Whether there are more than the 256 curves given. Ask for them by `names` or `node`.
    truncated: bool
    #: False if this only adds to the answer that `after` came from. After a rewind it is true again.
    whole: bool


class JobError(Resource):
    code: str
    message: str
    param: str | None


class JobEvent(Resource):
    created_at: int
    #: For `metrics`: `step`, `total_steps`, `train_loss` and the rest.
    data: dict[str, Any]
    id: str
    level: str
    message: str
    object: str
    type: str


class KeyLimits(Resource):
    #: The key's.
    id: str
    #: The same for calls to models.
    model_requests_per_minute: int | None
    object: str
    project_id: str
    #: For each key, in each API process. Null leaves it to the project's limit, then to the service's.
    requests_per_minute: int | None


class LabelCount(Resource):
    label: str
    records: int


class Ledger(Resource):
    gpu_hours: float
    interruptions: list[Interruption]
    job_id: str
    object: str
    seconds: Seconds


class Lengths(Resource):
    max: int
    median: int
    min: int
    p90: int
    p99: int
    total: int


class Link(Resource):
    expires_at: int
    id: str
    link: str
    object: str


class LinkPreview(Resource):
    email: str
    expires_at: int
    #: Whether it sets a password. If not, an invitation needs its invitee to be signed in.
    needs_password: bool
    #: The name of the project that it invites to.
    project: str | None
    purpose: str
    role: str | None


class LogLines(Resource):
    attempt: int | None
    created_at: int
    id: str
    #: An index into the attempt's `nodes`, or null for the output of the batch script itself.
    node: int | None
    object: str
    text: str


class Lora(Resource):
    alpha: float
    dropout: float
    rank: int


class LoraChoices(Resource):
    alpha: float | None
    dropout: float | None
    rank: int | None


class Mapping(Resource):
    #: For each field of the layout, the column or nested path that holds it: `answers.text[0]`.
    columns: dict[str, str] | None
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


class Membership(Resource):
    #: The project's.
    id: str
    name: str
    role: str


class Method(Resource):
    dpo: MethodSettings | None
    image_classification: MethodSettings | None
    pretraining: MethodSettings | None
    supervised: MethodSettings | None
    text_classification: MethodSettings | None
    text_to_image: MethodSettings | None
    type: str


class MethodSettings(Resource):
    hyperparameters: HyperparameterChoices | None


class MetricPoint(Resource):
    attempt: int | None
    data: dict[str, Any]
    id: str
    #: For system metrics: an index into the attempt's `nodes`.
    node: int | None
    object: str
    #: For training metrics.
    step: int | None
    #: Unix seconds, with a fraction.
    time: float


class MlflowSettings(Resource):
    #: Made if it is missing. By default the job's own `experiment`, or else `tunery`.
    experiment: str | None
    #: The name of a project secret that lists the server among its `hosts`. It is sent as the bearer token.
    secret: str | None
    #: The tracking server's address, as in `MLFLOW_TRACKING_URI`.
    url: str
    #: With this, the secret is sent as that user's password instead.
    username: str | None


class Model(Resource):
    #: For an alias, the model that it now stands for.
    alias_of: str | None
    created: int
    id: str
    job_id: str | None
    #: Null unless it is an adapter.
    lora: Lora | None
    method: str | None
    object: str
    owned_by: str
    #: The base model of a tuned one.
    parent: str | None
    quantization: str | None


class ModelAlias(Resource):
    #: Its name.
    id: str
    model: str
    object: str
    #: What it pointed at before, the latest first.
    previous: list[str]
    #: When it was pointed at `model`.
    updated_at: int


class Node(Resource):
    cpus: int
    #: Those that a job could be given, after a boot if need be.
    free_gpus: int
    gpu_type: str | None
    gpus: int
    name: str
    partitions: list[str]
    #: Why it is drained or down.
    reason: str | None
    #: Slurm's word, such as `idle`, `mixed` or `drained`, or else `starting`, `off` or `not_responding`.
    state: str


class Partition(Resource):
    free_gpus: int
    gpus: int
    is_default: bool
    max_nodes_per_job: int | None
    max_time_minutes: int | None
    min_nodes_per_job: int
    name: str
    nodes: int
    #: `up`, `down`, `drain` or `inactive`.
    state: str


class Problem(Resource):
    code: str
    #: The file within an archive.
    file: str | None
    #: The line, or a sheet's row, where the record starts. Counted from 1.
    line: int | None
    #: The cause and the remedy.
    message: str
    #: Counted from 1, over valid and invalid records alike.
    record: int | None
    severity: str


class Project(Resource):
    created_at: int
    #: It goes once its jobs and replicas have stopped.
    deleting: bool
    #: For each calendar month, in UTC.
    gpu_hours_per_month: float | None
    #: Allocated time in this calendar month, in UTC.
    gpu_hours_this_month: float
    id: str
    #: The most GPUs that its jobs may hold at once, over all clusters.
    max_gpus: int | None
    max_priority: str
    #: Beyond this, uploads, imports and new jobs are refused.
    max_stored_bytes: int | None
    #: The same for calls to models.
    model_requests_per_minute: int | None
    name: str
    object: str
    #: For each key, in each API process. Null leaves it to the project's limit, then to the service's.
    requests_per_minute: int | None


class ProjectMember(Resource):
    created_at: int
    disabled: bool
    email: str
    email_verified: bool
    #: The user's.
    id: str
    name: str | None
    object: str
    role: str


class ProjectSecret(Resource):
    created_at: int
    hosts: list[str]
    id: str
    name: str
    object: str
    updated_at: int


class ReceivedContents(Resource):
    bytes: int
    files: int


class Refreshed(Resource):
    #: Null for a browser, which gets it as a cookie that its scripts cannot read.
    access_token: str | None
    expires_in: int


class ReplicaLog(Resource):
    created_at: int
    #: The replica's.
    id: str
    message: str | None
    object: str
    #: Null until it has ended.
    outcome: str | None
    #: The end of its output.
    text: str


class Resources(Resource):
    cpus_per_node: int | None
    gpu_type: str | None
    gpus_per_node: int | None
    memory_gb: int | None
    nodes: int
    partition: str | None
    time_limit_minutes: int | None


class Sample(Resource):
    base: str | None
    prompt: str
    tuned: str | None


class Seconds(Resource):
    paused: float
    #: Reading and tokenizing the data.
    preparing: float
    #: In Tunery's queue or Slurm's, backing off, being staged, and while nodes boot.
    queued: float
    #: Steps that an earlier attempt had done already.
    repeating: float
    #: Standing still for checkpoints, and uploading the results.
    saving: float
    #: From allocation to the first step: set-up, health checks and loading.
    starting: float
    training: float


class Session(Resource):
    address: str
    created_at: int
    #: Whether it is the one that asks.
    current: bool
    expires_at: int
    id: str
    #: To the minute.
    last_used_at: int
    method: str
    object: str
    user_agent: str | None


class SessionTokens(Resource):
    #: A JWT, to use in place of an API key.
    access_token: str
    expires_at: int
    #: Seconds for which that works.
    expires_in: int
    id: str
    #: Gets new access tokens, until `expires_at`.
    refresh_token: str


class Shape(Resource):
    cpus_per_node: int | None
    gpu_type: str | None
    gpus_per_node: int
    max_nodes: int | None
    max_time_minutes: int | None
    memory_gb: int | None
    partition: str
    #: If any are listed, it is kept for them.
    priorities: list[str]


class SignInMethods(Resource):
    oidc: bool
    password: bool


class SignedIn(Resource):
    #: Null if the user was signed in already.
    session: SessionTokens | None
    user: User


class Snapshot(Resource):
    bytes: int
    created_at: int
    file_count: int
    id: str
    object: str
    workspace: str


class SnapshotFile(Resource):
    bytes: int
    executable: bool | None
    path: str
    sha256: str


class SnapshotFiles(Resource):
    files: list[SnapshotFile]


class Upload(Resource):
    bytes: int
    created_at: int
    #: For a pending direct upload.
    direct_parts: list[DirectPart] | None
    #: Each part, and each look at a direct upload, moves this on.
    expires_at: int
    file: File | None
    filename: str
    id: str
    object: str
    purpose: str
    status: str


class UploadPart(Resource):
    created_at: int
    id: str
    object: str
    upload_id: str


class Usage(Resource):
    cluster: str | None
    #: Of the GPU-hours that have a price. Null if none has.
    cost: float | None
    #: Such as 2026-01-31, in UTC.
    day: str | None
    gpu_hours: float
    #: The paging cursor.
    id: str
    images: int
    input_tokens: int
    #: The model that was called.
    model: str | None
    object: str
    output_tokens: int
    project: str | None
    project_id: str | None
    requests: int
    #: Held at the end of the last day, or now.
    stored_bytes: int
    trained_tokens: int
    #: The user's email address.
    user: str | None
    user_id: str | None


class User(Resource):
    created_at: int
    disabled: bool
    email: str
    #: Whether an instance admin or the identity provider has vouched for it.
    email_verified: bool
    has_password: bool
    id: str
    instance_admin: bool
    last_signed_in_at: int | None
    #: Sets the first password. It is given once, when the user is created.
    link: str | None
    name: str | None
    object: str
    #: The identity provider through which the user signs in.
    oidc_issuer: str | None
    #: In the order of joining.
    projects: list[Membership]


class WebhookDelivery(Resource):
    #: The last 20, oldest first.
    attempts: list[DeliveryAttempt]
    created_at: int
    event: WebhookEvent
    #: Sent as `webhook-id`, with every attempt.
    id: str
    next_attempt_at: int | None
    object: str
    status: str
    webhook_endpoint_id: str


class WebhookEndpoint(Resource):
    created_at: int
    #: A receiver that answers 410 turns this off.
    enabled: bool
    event_types: list[str]
    format: str
    id: str
    name: str
    object: str
    #: Given once, when it is made.
    signing_secret: str | None
    signing_secret_hint: str
    updated_at: int
    url: str


class WebhookEvent(Resource):
    created_at: int
    #: The `id` of what it is about, a `message` for people, and what else belongs to its type.
    data: dict[str, Any]
    id: str
    type: str


class WebhookEventTypes(Resource):
    data: list[str]
    object: str


class WebhookTest(Resource):
    event_type: str
    object: str
    #: What the receiver answered.
    status_code: int
    #: Always true: without an answer, the test is an error.
    success: bool
    webhook_endpoint_id: str


class WeightsFile(Resource):
    bytes: int
    #: The path again.
    id: str
    object: str
    path: str
    sha256: str


class Workspace(Resource):
    created_at: int
    id: str
    #: The newest snapshot's id.
    latest_snapshot: str | None
    name: str
    object: str
