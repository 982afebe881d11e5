//! Reads one file: `read FILE [MAPPING]`. Canonical records go to standard output and the report to
//! standard error. Exits with 1 if a job would refuse the file.

use std::error::Error;
use std::process::ExitCode;

use tunery_datasets::{Limits, Options};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let filename = arguments.next().ok_or("usage: read FILE [MAPPING]")?;
    let mapping = arguments.next().map(|json| serde_json::from_str(&json)).transpose()?;
    let options = Options { filename, mapping, limits: Limits::default(), scratch: std::env::temp_dir() };
    let report = tunery_datasets::read(options.filename.as_ref(), &options, &mut std::io::stdout().lock())?;
    eprintln!("{}", serde_json::to_string(&report)?);
    let Some(reason) = report.refusal().or_else(|| report.first_error().map(ToString::to_string)) else {
        return Ok(ExitCode::SUCCESS);
    };
    eprintln!("{reason}");
    Ok(ExitCode::FAILURE)
}
