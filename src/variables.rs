//! Reading the command line so that a wrong setting is named by its variable.

use std::collections::BTreeMap;

use clap::{
    CommandFactory, Parser,
    error::{ContextKind, ContextValue, ErrorKind},
};

use crate::cli::Cli;

const PREFIX: &str = "TUNERY_";
/// Those of clients, of jobs and of the tests, which may well be set where `tuneryd` starts.
const OTHERS: [&str; 16] = [
    "TUNERY_API_KEY",
    "TUNERY_DEBUG",
    "TUNERY_GPUS_PER_NODE",
    "TUNERY_HOST_ROOT",
    "TUNERY_LAUNCH_ID",
    "TUNERY_LIFE_STATE",
    "TUNERY_NODE_ADDRESS",
    "TUNERY_NODE_FOLDER",
    "TUNERY_OUTPUTS_DIR",
    "TUNERY_PRECISION",
    "TUNERY_RESUME_DIR",
    "TUNERY_RUN_FOLDER",
    "TUNERY_SAMPLES",
    "TUNERY_SECRET_VARIABLES",
    "TUNERY_STARTED_AT",
    "TUNERY_SUPERVISOR_PID",
];
const ALIKE: f64 = 0.6;

/// Each variable's flag, over all commands.
type Flags = BTreeMap<String, String>;

/// Exits on a flag, a value or a variable that is wrong.
pub fn parse() -> Cli {
    let mut flags = Flags::new();
    collect(&Cli::command(), &mut flags);
    let cli = Cli::try_parse().unwrap_or_else(|error| exit_naming_variables(&error, &flags));
    let strays: Vec<_> = std::env::vars_os()
        .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
        .filter(|(name, value)| {
            name.starts_with(PREFIX) && !flags.contains_key(name) && !is_anothers(name, value)
        })
        .map(|(name, _)| complaint(&name, &flags))
        .collect();
    if !strays.is_empty() {
        clap::Error::raw(ErrorKind::UnknownArgument, strays.concat()).exit();
    }
    cli
}

fn collect(command: &clap::Command, flags: &mut Flags) {
    let pair =
        |arg: &clap::Arg| Some((arg.get_env()?.display().to_string(), format!("--{}", arg.get_long()?)));
    flags.extend(command.get_arguments().filter_map(pair));
    command.get_subcommands().for_each(|command| collect(command, flags));
}

/// clap names only the flag, even if the value came from its variable.
fn exit_naming_variables(error: &clap::Error, flags: &Flags) -> ! {
    _ = error.print();
    let blamed = match error.get(ContextKind::InvalidArg) {
        Some(ContextValue::String(one)) => std::slice::from_ref(one),
        Some(ContextValue::Strings(several)) => several.as_slice(),
        _ => &[],
    };
    for (variable, flag) in flags {
        if blamed.iter().any(|arg| arg.split(' ').next() == Some(flag.as_str())) {
            eprintln!("{flag} is also set by {variable}.");
        }
    }
    std::process::exit(error.exit_code())
}

fn is_anothers(name: &str, value: &str) -> bool {
    // Kubernetes describes each service to each pod, in variables that begin with the service's name.
    let describes_a_service =
        ["_SERVICE_HOST", "_SERVICE_PORT", "_TCP_"].iter().any(|part| name.contains(part));
    OTHERS.contains(&name) || describes_a_service || value.starts_with("tcp://")
}

fn complaint(name: &str, flags: &Flags) -> String {
    let bare = |name: &str| name.trim_start_matches(PREFIX).to_uppercase();
    let nearest = (flags.keys().map(String::as_str).chain(OTHERS))
        .map(|known| (strsim::normalized_damerau_levenshtein(&bare(name), &bare(known)), known))
        .filter(|(likeness, _)| *likeness >= ALIKE)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((_, known)) => format!("{name} is no setting. Did you mean {known}?\n"),
        None => format!("{name} is no setting. Unset it; --help lists the settings.\n"),
    }
}
