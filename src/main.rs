//! `tuneryd`: the command line, and the wiring of the parts that it starts.

mod admin;
mod admin_access;
mod backup;
mod bounds;
mod cli;
mod console;
mod demo;
mod doctor;
mod folders;
mod listening;
mod logging;
mod postgres;
mod serve;
mod sign_in;
mod signals;
mod up;
mod variables;
mod worker;

use std::process::ExitCode;

use crate::cli::Command;

fn main() -> ExitCode {
    let cli = variables::parse();
    logging::start(cli.log_format, matches!(cli.command, Command::Up(_)));
    let runtime = tokio::runtime::Runtime::new().expect("the async runtime starts");
    let result = runtime.block_on(run(cli.command));
    // A dataset being parsed cannot be interrupted, and need not be waited for: it will be read again.
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Up(options) => up::run(*options).await,
        Command::Serve(options) => serve::run(*options).await,
        Command::Worker(options) => worker::run(*options).await,
        Command::Doctor(options) => doctor::run(*options).await,
        Command::Migrate(database) => {
            database.open().await.and_then(|_| console::print("The database is up to date."))
        }
        Command::Admin(options) => admin::run(options).await,
        Command::Install(options) => worker::install(options).await,
        Command::Openapi => console::print(tunery_api::document().to_pretty_json()?),
    }
}
