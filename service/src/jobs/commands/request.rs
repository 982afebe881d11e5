//! A request to run a command, as users write it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tunery_protocol::{
    command::{DEFAULT_OUTPUT, Distribution},
    placeholders::{self, Placeholder, Syntax},
};
use utoipa::ToSchema;

use crate::{
    Error, Result,
    integrations::NewIntegration,
    jobs::request::{Compute, check_labels, within},
    text,
};

/// Linux takes 128 KiB in one argument or variable.
const LONGEST_TEXT: usize = 30_000;
const MOST_ENTRIES: usize = 128;
/// What the supervisor sets for each process.
const RESERVED_VARIABLES: [&str; 8] = [
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
];

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCommand {
    /// Run by bash, in the code's folder. `${{inputs.x}}` and `${{outputs.y}}` become paths.
    pub command: String,
    /// The id of a workspace's snapshot, or of a file that is an archive.
    pub code: Option<String>,
    /// A name, `name@version` or an id. The built-in `runtime` unless given.
    pub environment: Option<String>,
    pub inputs: Option<BTreeMap<String, CommandInput>>,
    /// Folders to collect, besides `./outputs`.
    pub outputs: Option<Vec<String>>,
    /// Environment variables. Their values may hold placeholders too.
    pub env: Option<BTreeMap<String, String>>,
    /// More variables, each with the name of the project secret that is its value. They are masked in logs.
    pub secrets: Option<BTreeMap<String, String>>,
    /// Without it, each node runs the command once.
    pub distribution: Option<Distribution>,
    /// After so long with no output and no call to `tunery.job`, the attempt counts as hung, and is tried again.
    pub stall_minutes: Option<u32>,
    pub name: Option<String>,
    pub experiment: Option<String>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub compute: Option<Compute>,
    /// MLflow servers that its settings and metrics are copied to.
    pub integrations: Option<Vec<NewIntegration>>,
    /// End once the environment is built.
    pub dry_run: Option<bool>,
}

/// Give exactly one of `file`, `model`, `folder` and `job`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CommandInput {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// The file is an archive, and the input is the folder that it is unpacked into.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unpack: Option<bool>,
    /// Any base model, or a tuned model's own files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// A path in one of the cluster's `readable_folders`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// If it has not ended, this job waits for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// Which of the job's outputs: by default `outputs` of a command, and `model` of a fine-tune.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
}

impl CommandInput {
    fn check(&self, param: &str) -> Result<()> {
        let problem = if [&self.file, &self.model, &self.folder, &self.job].into_iter().flatten().count() != 1
        {
            "give exactly one of `file`, `model`, `folder` and `job`"
        } else if self.unpack.is_some() && self.file.is_none() {
            "`unpack` goes only with `file`"
        } else if self.output.is_some() && self.job.is_none() {
            "`output` goes only with `job`"
        } else {
            return Ok(());
        };
        Err(Error::invalid_value(param, problem))
    }
}

fn check_port(param: &str, name: &str) -> Result<()> {
    text::check_name(param, name)?;
    if name.contains('.') { Err(Error::invalid_value(param, "use a name without dots")) } else { Ok(()) }
}

fn check_variable(param: &str, name: &str) -> Result<()> {
    let is_plain = name.len() <= 128
        && name.starts_with(|letter: char| !letter.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    if !is_plain {
        return Err(Error::invalid_value(
            param,
            "a variable's name has letters, digits and underscores, and starts with no digit",
        ));
    }
    if name.starts_with("TUNERY_") || RESERVED_VARIABLES.contains(&name) {
        return Err(Error::invalid_value(param, format!("Tunery sets {name} itself; leave it out")));
    }
    Ok(())
}

impl NewCommand {
    /// Everything that can be judged without looking anything up.
    pub(super) fn check(&self) -> Result<()> {
        check_labels(&self.name, &self.experiment, &self.metadata)?;
        text::check_length("command", self.command.trim(), LONGEST_TEXT)?;
        let (inputs, outputs) = (self.inputs.iter().flatten(), self.outputs.as_deref().unwrap_or_default());
        let (env, secrets) = (self.env.iter().flatten(), self.secrets.iter().flatten());
        for (param, count) in [
            ("inputs", inputs.clone().count()),
            ("outputs", outputs.len()),
            ("env", env.clone().count()),
            ("secrets", secrets.clone().count()),
        ] {
            if count > MOST_ENTRIES {
                return Err(Error::invalid_value(param, format!("give up to {MOST_ENTRIES}, not {count}")));
            }
        }
        for (name, input) in inputs {
            let param = format!("inputs.{name}");
            check_port(&param, name).and_then(|()| input.check(&param))?;
        }
        for (index, name) in outputs.iter().enumerate() {
            check_port("outputs", name)?;
            if ["logs", DEFAULT_OUTPUT].contains(&name.as_str()) || outputs[..index].contains(name) {
                return Err(Error::invalid_value(
                    "outputs",
                    format!("the job's artifacts have a folder `{name}` already; choose another name"),
                ));
            }
        }
        self.check_text("command", &self.command)?;
        for (name, value) in env {
            let param = format!("env.{name}");
            check_variable(&param, name).and_then(|()| self.check_text(&param, value))?;
        }
        for (name, _) in secrets {
            let param = format!("secrets.{name}");
            check_variable(&param, name)?;
            if self.env.as_ref().is_some_and(|env| env.contains_key(name)) {
                return Err(Error::invalid_value(&param, "it is also in `env`; keep one"));
            }
        }
        if let Some(processes) = self.distribution.and_then(|distribution| distribution.processes_per_node) {
            within("distribution.processes_per_node", processes, 1..=1024)?;
        }
        self.stall_minutes.map_or(Ok(()), |minutes| within("stall_minutes", minutes, 1..=10_080))
    }

    fn check_text(&self, param: &str, text: &str) -> Result<()> {
        if text.chars().count() > LONGEST_TEXT {
            return Err(Error::invalid_value(
                param,
                format!("use up to {LONGEST_TEXT} characters; put the rest in a file"),
            ));
        }
        let declared = |placeholder: Placeholder<'_>| match placeholder {
            Placeholder::Input(name) => self.inputs.as_ref()?.get(name).map(|_| String::new()),
            Placeholder::Output(name) => {
                self.outputs.as_ref()?.iter().find(|output| *output == name).cloned()
            }
        };
        placeholders::fill(text, Syntax::Plain, declared).map(drop).map_err(|unknown| {
            Error::invalid_value(
                param,
                format!("{unknown} names none of the job's `inputs` or `outputs`; declare it there"),
            )
        })
    }
}
